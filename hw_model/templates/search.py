"""The tiling search: every candidate that fits is priced at once, as arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.hw_model.memo import Memo
from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.chip_file import ChipLike, load_chip
from npulab.hw_model.templates.kernel_cost import PIPES, Columns, FitError, KernelCost, Slot
from npulab.hw_model.templates.template import select, template_of
from npulab.hw_model.templates.work import Tiling, Work
from npulab.support.errors import InputError

_COSTS: Memo[KernelCost] = Memo()


@dataclass(frozen=True)
class Search:
    """The tilings of one kernel that fit, with what each would cost."""

    work: Work
    chip: Chip
    warm: tuple[float, ...]
    tilings: Columns
    use: Columns  # bytes of each buffer
    counts: Columns  # what the timing needs, before any coefficient is applied
    times: Columns

    @property
    def footprint(self) -> Any:
        return sum(self.use.values(), np.zeros_like(self.tilings["tiles"]))

    def ranking(self) -> Any:
        """The fastest first, and among equals the smallest."""
        return np.lexsort((self.footprint, self.times["latency"]))

    def best(self) -> int:
        latency = self.times["latency"]
        ties = np.flatnonzero(latency == latency.min())
        return int(ties[np.argmin(self.footprint[ties])])

    def cost(self, index: int) -> KernelCost:
        template, work, chip = template_of(self.work), self.work, self.chip
        row, times = select(self.tilings, index), select(self.times, index)
        tiling = template.tiling_of(row)
        slots = template.slots(work, chip, row)
        paths = template.path_bytes(work, chip, row)
        return KernelCost(
            work=work,
            tiling=tiling,
            tiles=int(row["tiles"]),
            tails=template.tails(work, tiling),
            slots=tuple(
                Slot(name, buffer, int(s["nbytes"]), int(s["copies"])) for name, buffer, s in slots if s["nbytes"]
            ),
            path_bytes={path: round(float(size)) for path, size in paths.items() if size},
            pipe_us={pipe: float(times[pipe]) for pipe in PIPES if times.get(pipe)},
            launch_us=float(times["launch"]),
            latency_us=float(times["latency"]),
            memory_bytes=float(times["memory_bytes"]),
            roofline_us=roofline_us(work, chip, self.warm),
        )


def search(
    work: Work, chip: Chip, warm: Sequence[float] = (), tiling: Tiling | None = None, whole_rows: bool = False
) -> Search:
    template = template_of(work)
    if chip.missing_dtypes and (lacking := {dtype.name for dtype in template.dtypes(work)} & {*chip.missing_dtypes}):
        raise InputError(f"{chip.name} has no {min(lacking)}; convert the graph, or price it on another chip")
    if tiling is not None and not isinstance(tiling, template.tiling_type):
        raise InputError(f"this kernel takes a {template.tiling_type.__name__}, not {type(tiling).__name__}")
    if tiling and (tiling.cores or 0) > (cores := template.all_cores(chip)):
        raise InputError(f"the tiling asks for {tiling.cores} cores, and {chip.name} has {cores}")
    warm = (*warm, *(0.0,) * (len(work.read_bytes) - len(warm)))
    tilings = template.candidates(work, chip) if tiling is None else template.columns_of(work, tiling)
    tilings |= template.trips(work, chip, tilings)
    if whole_rows and "pieces" in tilings and tiling is None:
        tilings = select(tilings, tilings["pieces"] == 1)
    use: Columns = {}
    for _, buffer, slot in template.slots(work, chip, tilings):
        use[buffer] = use.get(buffer, np.zeros_like(tilings["tiles"])) + slot["nbytes"] * slot["copies"]
    fullness = np.array([use[buffer] / chip.buffers[buffer] for buffer in use])
    worst = fullness.max(axis=0) if use else np.zeros_like(tilings["tiles"])
    fitting = np.flatnonzero(worst <= 1)
    if not len(fitting):
        nearest = worst.argmin()
        buffer = list(use)[fullness[:, nearest].argmax()]
        what = "the smallest tiling" if tiling is None else f"the tiling {tiling}"
        raise FitError(what, buffer, int(use[buffer][nearest]), chip.buffers[buffer])
    tilings = select(tilings, fitting)
    counts = template.counts(work, chip, tilings, warm)
    return Search(work, chip, warm, tilings, select(use, fitting), counts, template.times(counts, chip))


def price(
    work: Work,
    chip: ChipLike = "910b2",
    tiling: Tiling | None = None,
    *,
    warm: Sequence[float] = (),
    whole_rows: bool = False,
) -> KernelCost:
    """The cost under the given tiling, or under the best one. What does not fit raises FitError.

    `warm` is the part of each read that L2 holds already. `whole_rows` admits no tile that cuts a reduced axis.
    """
    question = work, load_chip(chip), tuple(warm), tiling, whole_rows

    def answer() -> KernelCost:
        found = search(*question)
        return found.cost(found.best())

    return _COSTS.get(question, answer)


def roofline_us(work: Work, chip: Chip, warm: Sequence[float]) -> float:
    """The longer of the arithmetic at its peak rate, and of reading once what L2 does not hold."""
    cold = sum(size * (1 - part) for size, part in zip(work.read_bytes, warm))
    peak = template_of(work).cube_flops(work, chip)
    arithmetic = work.flops / peak * 1e6 if peak else 0.0
    return max(arithmetic, cold / chip.gm_gb_per_s / 1e3)
