"""The keys of a config.json, read by type. It remembers which were read, so that the rest can be judged."""

from __future__ import annotations

import json
from collections.abc import Mapping
from numbers import Real
from typing import Any

from npulab.support.errors import InputError
from npulab.support.files import PathLike, read_text


def read_json(path: PathLike) -> dict[str, Any]:
    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        items: dict[str, Any] = {}
        for key, item in pairs:
            if items.setdefault(key, item) is not item and items[key] != item:
                raise InputError(f"{path} gives {key} twice, as {spell(items[key])} and as {spell(item)}")
        return items

    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=unambiguous)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, with keys")
    return content


def spell(item: Any) -> str:
    text = json.dumps(item, default=str)
    return text if len(text) <= 40 else f"{text[:37]}..."


class Keys:
    """A key that is null counts as absent. One without a default is required."""

    def __init__(self, items: Mapping[str, Any], source: str) -> None:
        self.source = source
        self._items = {key: item for key, item in items.items() if item is not None}
        self._nulls = items.keys() - self._items.keys()
        self._read: set[str] = set()

    @property
    def unread(self) -> dict[str, Any]:
        return {key: item for key, item in self._items.items() if key not in self._read}

    def is_null(self, key: str) -> bool:
        """For the few keys that null turns off, and that have a default where they are absent."""
        return key in self._nulls

    def get(self, *spellings: str, default: Any = None) -> Any:
        self._read.update(spellings)
        given = [key for key in spellings if key in self._items]
        if other := [key for key in given[1:] if self._items[key] != self._items[given[0]]]:
            raise InputError(f"{self.source}: {given[0]} and {other[0]} mean the same, but differ; keep one")
        return self._items[given[0]] if given else default

    def count(self, *spellings: str, default: int | None = None, least: int = 1) -> int:
        item = self._required(spellings, default)
        if not _is_number(item) or not least <= item < 2**31 or item % 1:
            raise self.wrong(spellings[0], f"a whole number from {least} to 2**31", item)
        return int(item)

    def positive(self, key: str, default: float | None = None) -> float:
        if not _is_number(item := self._required((key,), default)) or not 0 < item < 1e38:
            raise self.wrong(key, "a positive number", item)
        return float(item)

    def flag(self, key: str) -> bool:
        if (item := self.get(key, default=False)) not in (False, True):
            raise self.wrong(key, "true or false", item)
        return bool(item)

    def text(self, *spellings: str, default: str | None = None) -> str:
        if not isinstance(item := self._required(spellings, default), str):
            raise self.wrong(spellings[0], "text", item)
        return item

    def listed(self, key: str, kind: type) -> list[Any]:
        items = self.get(key, default=[])
        if not isinstance(items, list | tuple) or any(type(item) is not kind for item in items):
            raise self.wrong(key, f"a list of {'names' if kind is str else 'whole numbers'}", items)
        return list(items)

    def nested(self, key: str) -> Mapping[str, Any]:
        if not isinstance(items := self.get(key, default={}), Mapping):
            raise self.wrong(key, "an object with keys", items)
        return items

    def wrong(self, key: str, wanted: str, item: Any) -> InputError:
        return InputError(f"{self.source}: {key} must be {wanted}, not {spell(item)}")

    def _required(self, spellings: tuple[str, ...], default: Any) -> Any:
        if (item := self.get(*spellings, default=default)) is None:
            raise InputError(f"{self.source} lacks {spellings[0]}")
        return item


def _is_number(item: Any) -> bool:
    return isinstance(item, Real) and not isinstance(item, bool)
