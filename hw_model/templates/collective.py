"""An exchange between devices. Each sends a piece to every other, once for a gather and twice for an all-reduce.

The vector cores copy small pieces themselves, which starts quickly. Large ones go to the DMA engines, which take long
to schedule and then fill the links.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import Effect
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.template import Template, register_template
from npulab.hw_model.templates.work import require_counts
from npulab.ir.core.dtypes import FLOAT16, as_dtype
from npulab.support.errors import InputError

_PHASES = {"AllReduce": 2, "AllGather": 1, "ReduceScatter": 1}
_SHARPNESS = 12  # of the change from one way to the other, which a fit needs to be smooth
_SIZES_A_GROUP = 16


@dataclass(frozen=True)
class Collective:
    op: str
    devices: int
    nbytes: int  # of one device's operand
    dtype: Any = FLOAT16

    def __post_init__(self) -> None:
        require_counts(self, "devices", "nbytes")
        if self.op not in _PHASES or self.devices < 2:
            raise InputError(f"a collective is one of {', '.join(_PHASES)}, on 2 devices or more")
        object.__setattr__(self, "dtype", as_dtype(self.dtype))

    @property
    def piece_bytes(self) -> float:
        """What one device sends to one other at a time."""
        return self.nbytes if self.op == "AllGather" else self.nbytes / self.devices

    @property
    def sent_bytes(self) -> float:
        return _PHASES[self.op] * (self.devices - 1) * self.piece_bytes

    @property
    def flops(self) -> int:
        return 0 if self.op == "AllGather" else int((self.devices - 1) * self.piece_bytes // self.dtype.itemsize)

    @property
    def read_bytes(self) -> tuple[float, ...]:
        return (self.nbytes,)

    @property
    def written_bytes(self) -> float:
        return self.piece_bytes * (1 if self.op == "ReduceScatter" else self.devices)


@dataclass(frozen=True)
class Untiled:
    """For work that the vendor's library cuts as it likes."""

    cores: int | None = None

    def __str__(self) -> str:
        return "untiled"


@register_template
class CollectiveTemplate(Template[Collective, Untiled]):
    name = "collective"
    work_type = Collective
    tiling_type = Untiled
    transfer_error = 0.5
    coefficients: ClassVar[Mapping[str, Effect]] = {
        "link_launch_us": Effect(3.0, 0.5, 100),
        "link_peer_us": Effect(0.3, 0.001, 20),  # to signal each other device
        "link_remote_us": Effect(10.0, 0.01, 500),  # for each phase that leaves the server
        "link_copy_gb_per_s": Effect(40.0, 1, 2000),  # at which the vector cores copy to one device
        "link_copy_growth": Effect(0.5, 0.01, 1),  # the power of the count of peers by which that grows
        "link_gather_mib": Effect(1.0, 0.01, 100),  # the piece from which a gather goes to the DMA engines
        "link_reduce_mib": Effect(1.0, 0.01, 100),  # the same for a reduction
        "link_schedule_us": Effect(60.0, 1, 2000),  # for each phase on the DMA engines
        "link_schedule_growth": Effect(0.2, 0.001, 1),  # the power of the count of peers by which that grows
        "link_efficiency": Effect(0.97, 0.1, 1),
        "link_reduce_efficiency": Effect(0.93, 0.1, 1),  # on top of that
    }

    def all_cores(self, chip: Chip) -> int:
        return chip.vector_cores

    def candidates(self, work: Collective, chip: Chip) -> Columns:
        return {"cores": np.array([chip.vector_cores], float)}

    def trips(self, work: Collective, chip: Chip, t: Columns) -> Columns:
        return {"tiles": np.array([work.devices - 1], float), "cores": t.get("cores", np.array([chip.vector_cores]))}

    def path_bytes(self, work: Collective, chip: Chip, t: Columns) -> Columns:
        return {"gm->link": work.sent_bytes}

    def group(self, work: Collective) -> Hashable:
        return work.devices, int(math.log(work.nbytes, _SIZES_A_GROUP))

    def counts(self, work: Collective, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
        return {
            "peers": t["tiles"],
            "phases": _PHASES[work.op],
            "reduces": float(work.op != "AllGather"),
            "is_remote": float(work.devices > chip.link_devices),
            "piece": work.piece_bytes,
            "sent": work.sent_bytes,
            "link_rate": 1e3 * _gb_per_s(work, chip),
            "touched": work.nbytes * (1 - warm[0]) + work.written_bytes,
        }

    def times(self, c: Columns, chip: Chip) -> Columns:
        k = chip.coefficients
        link_rate = c["link_rate"] * k.link_efficiency * k.link_reduce_efficiency ** c["reduces"]
        link = np.maximum(c["sent"] / link_rate, c["touched"] / (1e3 * chip.gm_gb_per_s))
        start = k.link_launch_us + k.link_peer_us * c["peers"] + k.link_remote_us * c["phases"] * c["is_remote"]
        copied = np.maximum(c["sent"] / (1e3 * k.link_copy_gb_per_s * c["peers"] ** k.link_copy_growth), link)
        scheduled = np.hypot(k.link_schedule_us * c["phases"] * c["peers"] ** k.link_schedule_growth, link)
        limit = 2**20 * np.where(c["reduces"], k.link_reduce_mib, k.link_gather_mib)
        is_small = 1 / (1 + (c["piece"] / limit) ** _SHARPNESS)
        latency = start + scheduled - is_small * np.maximum(scheduled - copied, 0)
        busy = link + is_small * (np.minimum(copied, scheduled) - link)
        return {"link": busy, "launch": latency - busy, "latency": latency, "memory_bytes": c["touched"]}


def _gb_per_s(work: Collective, chip: Chip) -> float:
    """What one device can send to all others."""
    if not (chip.link_gb_per_s and chip.pair_gb_per_s and chip.link_devices):
        raise InputError(
            f"{chip.name} has no figures for its links, so {work.op} cannot be priced; "
            "give it link_gb_per_s, pair_gb_per_s and link_devices"
        )
    if work.devices <= chip.link_devices:
        return min(chip.link_gb_per_s, (work.devices - 1) * chip.pair_gb_per_s)
    if not chip.remote_gb_per_s:
        raise InputError(
            f"the links of {chip.name} join {chip.link_devices} devices, not {work.devices}; "
            "give it remote_gb_per_s for the network between servers"
        )
    return min(chip.link_gb_per_s, chip.remote_gb_per_s)
