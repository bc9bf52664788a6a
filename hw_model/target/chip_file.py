"""Chip files, which are TOML, and chip names as people type them."""

from __future__ import annotations

import difflib
import json
import os
import re
import tomllib
import zlib
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import tomli_w

from npulab.hw_model.target.chip import BUFFERS, FIGURES, LISTS, REQUIRED, Accuracy, Chip
from npulab.hw_model.target.coefficients import EFFECTS
from npulab.ir.core.dtypes import CODES
from npulab.support.errors import InputError
from npulab.support.files import PathLike, read_text, write_text
from npulab.support.guard import expanded

ChipLike: TypeAlias = Chip | PathLike
VERSION = 2
FOLDER = Path(__file__).parent / "chips"
BUILT_IN = tuple(sorted(path.stem for path in FOLDER.glob("*.toml")))
_ALIASES = {"310p3": "310p", "910c": "a3", "91093": "a3", "950pr9589": "950pr"}
_UNITS = {"": 1, "b": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECTIONS = ("version", "name", "base", "fitted_on", "digest", "coefficients", "accuracy", "sources")
# Coefficients of version 2, each with the one that stood for its effect too in version 1.
_SPLIT_OFF = {
    "blocked_gm_efficiency": "cube_gm_efficiency",
    "conv_efficiency": "cube_efficiency",
    "conv_gm_efficiency": "cube_gm_efficiency",
    "conv_launch_us": "cube_launch_us",
    "norm_row_cycles": "reduce_row_cycles",
    "trans_data_factor": "transpose_factor",
    "trans_data_setup_us": "transpose_setup_us",
    "trans_filters_factor": "transpose_factor",
}
_NEEDED_PATHS = ("gm->l1", "l1->l0a", "l1->l0b", "gm->ub", "ub->gm")


def load_chip(chip: ChipLike = "910b2", /, **changes: Any) -> Chip:
    """A built-in chip or a chip file, with some figures changed: `load_chip("910b2", ub_bytes="256 KiB")`.

    The same can be written where only text fits, as `910b2,ub_bytes=256KiB`.
    """
    if not isinstance(chip, Chip | str | os.PathLike):
        raise InputError(f"a chip is a name, a file or a Chip, not {type(chip).__name__}")
    if isinstance(chip, str) and "=" in chip and not os.path.isfile(expanded(chip)):
        chip, *settings = re.split(r"\s*,\s*(?=[\w.-]+\s*=)", chip)
        pairs = (setting.split("=", 1) for setting in settings)
        changes = {name.strip(): text.strip() for name, text in pairs} | changes
    if not isinstance(chip, Chip):
        name = built_in_name(chip) if isinstance(chip, str) else None
        if name is None and "=" in str(chip) and not os.path.exists(expanded(chip)):
            raise InputError(f"name the chip before the figures that change, as in 910b2,{chip}")
        if name is None and not os.path.exists(expanded(chip)) and not Path(chip).suffix:
            raise InputError(f"no chip is named {str(chip)!r}; give a chip file or one of {', '.join(BUILT_IN)}")
        chip = _built_in(name) if name else _read(Path(chip))
    return _changed(chip, changes) if changes else chip


def save_chip(chip: ChipLike, path: PathLike) -> None:
    """Write a chip file that has every figure, and needs no base."""
    chip = load_chip(chip)
    figures, effects = {name: getattr(chip, name) for name in FIGURES}, dict(chip.coefficients)
    table = {"version": VERSION, "name": chip.name, "fitted_on": chip.fitted_on, "digest": _digest(figures | effects)}
    table |= {name: _spelled(name, figure) for name, figure in figures.items()}
    table |= {"sources": dict(chip.sources), "coefficients": effects, "accuracy": list(map(asdict, chip.accuracy))}
    write_text(path, tomli_w.dumps(table))


def _digest(numbers: Mapping[str, Any]) -> str:
    """Tells whether a file still has the figures and coefficients that its accuracy was measured with."""
    plain = {name: item if name in LISTS else float(item) for name, item in numbers.items()}
    return f"{zlib.crc32(json.dumps(plain, sort_keys=True).encode()):08x}"


def _spelled(name: str, figure: Any) -> Any:
    for unit in ("GiB", "MiB", "KiB") if name.endswith("_bytes") else ():
        if figure % _UNITS[unit.lower()] == 0:
            return f"{figure // _UNITS[unit.lower()]} {unit}"
    return figure


def built_in_name(typed: str) -> str | None:
    name = re.sub(r"[\s_-]", "", typed.lower()).removeprefix("ascend")
    name = _ALIASES.get(name, name)
    return name if name in BUILT_IN else None


@cache
def _built_in(name: str) -> Chip:
    return _read(FOLDER / f"{name}.toml")


def _read(path: Path) -> Chip:
    text = read_text(path)
    try:
        return _from_table(tomllib.loads(text), path.stem)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a TOML chip file: {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _from_table(table: dict[str, Any], stem: str) -> Chip:
    if (version := str(table.get("version", 1))) not in map(str, range(1, VERSION + 1)):
        raise InputError(f"it has version {table['version']!r}, and this npulab reads versions 1 to {VERSION}")
    _require_known(table, (*FIGURES, *_SECTIONS), "field")
    for section in ("coefficients", "sources"):
        if not isinstance(table.setdefault(section, {}), dict):
            raise InputError(f"{section} must be a table")
    _require_known(table["coefficients"], EFFECTS, "coefficient")
    _require_known(table["sources"], (*FIGURES, "coefficients"), "source")
    figures = {name: _figure(name, table[name]) for name in FIGURES if name in table}
    name = str(table.get("name", stem))
    if "base" in table:
        if not (base := built_in_name(str(table["base"]))):
            raise InputError(f"base must be one of {', '.join(BUILT_IN)}, not {table['base']!r}")
        chip = replace(_built_in(base), name=name, **figures)
    elif missing := [name for name in REQUIRED if name not in figures]:
        raise InputError(f'it lacks {", ".join(missing)}; give them, or start from a chip with base = "910b2"')
    else:
        chip = Chip(name, **figures)
    effects = {name: _coefficient(name, item) for name, item in table["coefficients"].items()}
    inherited = {name: text for name, text in chip.sources.items() if name not in figures}
    # A base's measured error does not hold for a chip that differs from it, even under the same name.
    fitted_on = f"the built-in {name}" if name == chip.fitted_on and (figures or effects) else chip.fitted_on
    fitted_on = str(table.get("fitted_on", fitted_on))
    if fitted_on == name and table.get("digest") not in (None, _digest(figures | effects)):
        fitted_on = f"{name} before its file was edited"
    accuracy = _accuracy(table.get("accuracy", ()))
    if "accuracy" not in table or (accuracy and all(entry.measured_on for entry in accuracy)):
        accuracy += chip.accuracy
    if version == "1":
        effects = {new: effects[old] for new, old in _SPLIT_OFF.items() if old in effects} | effects
        if "cube_depth_float32" in figures:  # it was the rate of convolutions too
            chip = replace(chip, cube_depth_hf32=figures.get("cube_depth_hf32", 0))
    return replace(
        chip,
        coefficients=chip.coefficients | effects,
        fitted_on=fitted_on,
        accuracy=accuracy,
        sources=inherited | {name: str(text) for name, text in table["sources"].items()},
    )


def _changed(chip: Chip, changes: Mapping[str, Any]) -> Chip:
    _require_known(changes, (*FIGURES, *EFFECTS), "chip field", listed=FIGURES)
    figures = {name: _figure(name, item) for name, item in changes.items() if name in FIGURES}
    effects = {name: _coefficient(name, item) for name, item in changes.items() if name in EFFECTS}
    changed = replace(chip, coefficients=chip.coefficients | effects, **figures)
    if changed == chip:
        return chip
    name = ",".join([chip.name, *(f"{name}={item}" for name, item in changes.items())])
    return replace(changed, name=name, sources={**chip.sources, **dict.fromkeys(figures, "changed by the user")})


def _require_known(given: Collection[str], known: Collection[str], what: str, listed: Collection[str] = ()) -> None:
    for name in given:
        if name not in known:
            typed = name.lower()
            close = [item for item in known if item.startswith(f"{typed}_")]
            close = close or difflib.get_close_matches(typed, known, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(listed or known)}"
            raise InputError(f"unknown {what} {name!r}; {hint}")


def _number(name: str, item: Any) -> float:
    if isinstance(item, Real) and not isinstance(item, bool) and item < 2**63 and not item < -(2**63):
        return float(item)
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e[+-]?\d{1,2})?)\s*([a-z]*)\s*", item.lower()) if type(item) is str else None
    if match and match[2] in (_UNITS if name.endswith("_bytes") else ("",)):
        return float(match[1]) * _UNITS[match[2]]
    raise InputError(f"{name} must be a number{', or a size such as 256KiB' * name.endswith('_bytes')}, not {item!r}")


def _figure(name: str, item: Any) -> Any:
    if name == "paths":
        return _paths(item)
    if name == "missing_dtypes":
        return _dtypes(item)
    number, whole = _number(name, item), FIGURES[name] == "int"
    if not 0 <= number < 2**62 or (whole and number % 1) or (name in REQUIRED and not number):
        raise InputError(f"{name} must be a positive {'whole ' * whole}number, not {item!r}")
    return int(number) if number % 1 == 0 else number


def _paths(item: Any) -> tuple[str, ...]:
    memory = "|".join(("gm", *BUFFERS))
    if not isinstance(item, list | tuple) or not all(re.fullmatch(f"({memory})->({memory})", str(p)) for p in item):
        raise InputError(f'paths must be a list such as ["gm->l1", "l1->l0a"], not {item!r}')
    if missing := [path for path in _NEEDED_PATHS if path not in item]:
        raise InputError(f"paths lacks {', '.join(missing)}")
    if "l0c->gm" not in item and "l0c->ub" not in item:
        raise InputError("paths needs l0c->gm or l0c->ub")
    return tuple(item)


def _dtypes(item: Any) -> tuple[str, ...]:
    names = item.split() if isinstance(item, str) else item
    known = [dtype.name for dtype in CODES]
    if not isinstance(names, list | tuple) or not all(name in known for name in names):
        raise InputError(f'missing_dtypes must be a list such as ["bfloat16"], not {item!r}')
    return tuple(names)


def _coefficient(name: str, item: Any) -> float:
    number, effect = _number(name, item), EFFECTS[name]
    if not effect.low <= number <= effect.high:
        raise InputError(f"{name} must lie between {effect.low} and {effect.high}, not {item!r}")
    return number


def _accuracy(entries: Any) -> tuple[Accuracy, ...]:
    try:
        return tuple(
            Accuracy(
                str(entry["kind"]),
                tuple(map(str, entry["dtypes"])),
                int(entry["rows"]),
                float(entry["median"]),
                float(entry["p90"]),
                int(entry.get("least_bytes", Accuracy.least_bytes)),
                int(entry.get("most_bytes", Accuracy.most_bytes)),
                entry.get("batched") is True,
                float(entry.get("spread", 0)),
                str(entry.get("measured_on", "")),
            )
            for entry in entries
        )
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError("each [[accuracy]] needs kind, dtypes, rows, median and p90") from None
