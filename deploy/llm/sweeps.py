"""Sweeps of a language model over sizes, types, chips and chip figures."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from npulab.deploy.llm.deployment import Deployment
from npulab.deploy.llm.estimator import estimate_llm, host_time, precision_on, priced, whole
from npulab.frontends.config.architecture import ConfigLike, read_architecture
from npulab.hw_model import load_chip
from npulab.hw_model.target.chip import FIGURES
from npulab.support.errors import InputError, NpulabError
from npulab.support.table import Table
from npulab.support.text import printable, spell_bytes, wrapped

RESULTS = ("prefill_us", "decode_us", "tokens_per_s", "peak_bytes", "fits", "max_batch")


class Sweep(Table):
    """A table whose first columns are the settings that were varied."""

    notes: tuple[str, ...] = ()  # those of its estimates, each once

    @property
    def settings(self) -> list[str]:
        return [name for name in self.columns if name not in (*RESULTS, "error")]

    def __repr__(self) -> str:
        notes = (wrapped(note, indent=4) for note in self._footnotes())
        return "\n".join([super().__repr__(), *notes])

    def _repr_html_(self) -> str:
        return super()._repr_html_() + "".join(f"<p>{escape(note)}</p>" for note in self._footnotes())

    def _causes(self) -> dict[str, str]:
        """A mark for each error. They are long and repeat, so they stand once, under the table."""
        causes = dict.fromkeys(row["error"] for row in self if "error" in row)
        return {cause: f"[{number}]" for number, cause in enumerate(causes, 1)}

    def _footnotes(self) -> list[str]:
        return [printable(line) for line in (*(f"{mark} {why}" for why, mark in self._causes().items()), *self.notes)]

    def _cells(self) -> tuple[list[str], list[list[str]], str]:
        shown = Table({name: item for name, item in row.items() if name != "error"} for row in self)
        marks = self._causes()
        for row, cells in zip(self, shown):
            if "error" in row:
                cells[RESULTS[0]] = marks[row["error"]]
        columns, lines, sides = shown._cells()
        for row, line in zip(self, lines):
            for place, name in enumerate(columns):
                if name in row and name.endswith(("_bytes", "_us")):
                    line[place] = spell_bytes(row[name]) if name.endswith("_bytes") else f"{row[name]:,.0f}"
        return columns, lines, sides


def sweep_llm(config: ConfigLike, *, passes: Any = None, **settings: Any) -> Sweep:
    """A row for every combination of the settings that are lists, such as `batch=[1, 8], gm_gb_per_s=[1600, 3200]`.

    A setting is an argument of `estimate_llm` or a figure of the chip. A case that fails has its cause under "error".
    """
    model = read_architecture(config)
    varied = {name: list(item) for name, item in settings.items() if _is_list(item)}
    if empty := [name for name, items in varied.items() if not items]:
        raise InputError(f"{empty[0]} lists nothing to sweep over")
    arguments = inspect.signature(estimate_llm).parameters
    defaults = {name: each.default for name, each in arguments.items() if name not in ("config", "passes")}
    deployments: dict[Any, Deployment] = {}
    rows = Sweep()
    for values in itertools.product(*varied.values()):
        case = defaults | settings | dict(zip(varied, values))
        base = load_chip(case["chip"])
        chip = load_chip(base, **{name: item for name, item in case.items() if name not in defaults})
        precision = precision_on(chip, model, case["dtype"])
        sizes = {name: whole(name, case[name]) for name in ("batch", "prompt", "generate", "devices")}
        host_us = host_time(case["host_us"])
        labels = case | {name: getattr(chip, name) for name in case if name in FIGURES}
        labels |= sizes | {"chip": base.name, "dtype": precision.name}
        rows.append({name: labels[name] for name in varied})
        # A pass may ask what the chip is.
        key = precision, sizes.pop("devices"), chip if passes else None
        try:
            if key not in deployments:
                deployments[key] = Deployment.of(model, precision, key[1], chip, passes)
            cost = priced(deployments[key], chip, host_us=host_us, **sizes)
            rows[-1] |= {name: getattr(cost, name) for name in RESULTS}
            rows.notes = tuple(dict.fromkeys((*rows.notes, *cost.notes)))
        except NpulabError as error:
            rows[-1]["error"] = str(error)
    if all("error" in row for row in rows):
        raise InputError(rows[0]["error"])
    return rows


def _is_list(item: Any) -> bool:
    return isinstance(item, Iterable) and not isinstance(item, str | Mapping | os.PathLike)
