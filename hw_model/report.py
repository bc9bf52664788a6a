"""The result of `estimate`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from itertools import groupby, pairwise
from typing import Any

from npulab.hw_model.allocation.plan import MemoryPlan, as_recorded, plan_static
from npulab.hw_model.interval import interval_us
from npulab.hw_model.results.breakdown import by_layer, by_shape
from npulab.hw_model.results.kernel import Kernel
from npulab.hw_model.results.terminal import AS_TEXT
from npulab.hw_model.target.chip import BUFFERS, Chip
from npulab.hw_model.templates.kernel_cost import PIPES, FitError
from npulab.ir import Graph, Trait, has_trait
from npulab.ir.analysis.layers import Path, layer_paths
from npulab.support.table import Table
from npulab.support.text import printable, spell_bytes, wrapped

_TOP = 12


@dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    chip: Chip
    graph: Graph  # as it was priced, with static shapes
    kernels: tuple[Kernel, ...]  # in the order in which they run, one after another
    free: Mapping[str, int]  # how many nodes launch nothing, by reason
    notes: tuple[str, ...]
    assumed: frozenset[str]  # values whose size depends on data
    compiled: bool = False  # whether the graph was first folded, fused and laid out as the vendor's compiler does

    @cached_property
    def latency_us(self) -> float:
        return float(sum(kernel.latency_us for kernel in self.kernels))

    @cached_property
    def interval_us(self) -> tuple[float, float]:
        """Where the measured time should fall, four times in five."""
        return interval_us(self.chip, self.kernels)

    @cached_property
    def memory(self) -> MemoryPlan:
        """The plan that the graph carries, or else a new one."""
        return as_recorded(self.graph, plan_static(self.graph, self.assumed, scratch=dict(self._handed_on())))

    def _handed_on(self) -> Iterator[tuple[str, int]]:
        """The bytes that the kernels of one node pass to each other, as the experts' do with a row for each choice."""
        for name, kernels in groupby(self.kernels, lambda kernel: kernel.node):
            written = [round(kernel.cost.work.written_bytes) for kernel in kernels][:-1]
            if written and not has_trait(self.graph.node(name), Trait.ATTENTION):  # which writes to the cache first
                yield name, max(map(sum, pairwise([0, *written])))

    @cached_property
    def peak_bytes(self) -> dict[str, int]:
        """Global memory with its weights, and the most that any kernel uses of each buffer in one core."""
        peaks = [cost.peak_bytes for cost in {id(kernel.cost): kernel.cost for kernel in self.kernels}.values()]
        return {"gm": self.memory.total_bytes} | {name: max((p[name] for p in peaks), default=0) for name in BUFFERS}

    @property
    def misfit(self) -> FitError | None:
        """What is wrong if the model is larger than the chip's global memory."""
        needed = self.memory.total_bytes
        return FitError("the model", "gm", needed, self.chip.gm_bytes) if needed > self.chip.gm_bytes else None

    @property
    def table(self) -> Table:
        """A row for each kernel, with every figure."""
        paths = sorted({path for kernel in self.kernels for path in kernel.path_bytes})
        return Table(
            {name: getattr(kernel, name) for name in ("name", "op", "kind", "dtype", "runs", "latency_us")}
            | {"shapes": kernel.spelled_shapes, "bound": kernel.cost.bound, "tiling": str(kernel.tiling)}
            | {"cores": kernel.tiling.cores, "tails": "x".join(map(str, kernel.cost.tails))}
            | {"flops": kernel.cost.work.flops}
            | {name: getattr(kernel.cost, name) for name in ("tiles", "memory_bytes", "roofline_us", "launch_us")}
            | {f"{pipe}_us": kernel.cost.pipe_us.get(pipe, 0.0) for pipe in PIPES}
            | {f"{name}_bytes": size for name, size in kernel.peak_bytes.items()}
            | {f"{path.replace('->', '_to_')}_bytes": kernel.path_bytes.get(path, 0) for path in paths}
            | {"trust": kernel.trust.level, "trust_reason": kernel.trust.reason}
            for kernel in self.kernels
        )

    @property
    def by_shape(self) -> Table:
        """A row for each distinct kernel, with how often it runs."""
        return by_shape(self.kernels, self._paths)

    @property
    def by_layer(self) -> Table:
        """A row for each layer, or for a stretch of like ones."""
        return by_layer(self.kernels, self._paths)

    @cached_property
    def _paths(self) -> dict[str, Path]:
        paths = layer_paths(self.graph)
        first = next(filter(None, paths), ())  # what comes before any name, such as a TransData, serves that layer
        return {node.name: path or first for node, path in zip(self.graph.nodes, paths)}

    @property
    def by_op(self) -> Table:
        return self._shares("op")

    @property
    def trust(self) -> Table:
        """How much of the time rests on what."""
        return self._shares("kind", "dtype", "trust")

    def _shares(self, *columns: str) -> Table:
        groups: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for kernel in self.kernels:
            groups[tuple(str(getattr(kernel, name)) for name in columns)].append(kernel.latency_us)
        return Table(
            dict(zip(columns, key))
            | {"kernels": len(times), "latency_us": sum(times), "percent": 100 * sum(times) / self.latency_us}
            for key, times in sorted(groups.items(), key=lambda group: -sum(group[1]))
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "chip": self.chip.name,
            "compiled": self.compiled,
            "latency_us": self.latency_us,
            "interval_us": list(self.interval_us),
            "peak_bytes": self.peak_bytes,
            "memory": {name: getattr(self.memory, name) for name in ("peak_bytes", "lower_bound", "weight_bytes")},
            "fits": self.misfit is None,
            "misfit": self.misfit and {name: getattr(self.misfit, name) for name in ("buffer", "needed", "size")},
            "free_nodes": dict(self.free),
            "notes": list(self.notes),
            "trust": self.trust,
            "by_op": self.by_op,
            "by_layer": self.by_layer,
            "by_shape": self.by_shape,
            "kernels": [kernel.to_dict() for kernel in self.kernels],
        }

    def _summary(self) -> list[str]:
        plan, free = self.memory, ", ".join(f"{count} {reason}" for reason, count in self.free.items())
        use = {n: f"{n} {spell_bytes(self.peak_bytes[n])} of {spell_bytes(s)}" for n, s in self.chip.buffers.items()}
        return [
            f"{self.latency_us:,.1f} us on {self.chip.name}, {'compiled' if self.compiled else 'as written'}; "
            f"80% interval {self.interval_us[0]:,.1f} to {self.interval_us[1]:,.1f} us",
            f"kernels: {len(self.kernels)}" + (f"; free nodes: {free}" if free else ""),
            f"global memory: activations {spell_bytes(plan.peak_bytes)} (lower bound {spell_bytes(plan.lower_bound)}), "
            f"weights {spell_bytes(plan.weight_bytes)}",
            "buffers: {l1}, {ub},".format(**use),
            "  {l0a}, {l0b}, {l0c}".format(**use),
            *(str(self.misfit).replace(": ", ":\n  ").splitlines() if self.misfit else []),
            *self.notes,
        ]

    def _tables(self, top: int | None) -> dict[str, tuple[str, Table]]:
        """Each with its title, and cut to its `top` slowest rows."""
        tables = {"shape": self.by_shape, "layer": self.by_layer, "op": self.by_op}
        if len(tables["layer"]) < 2:
            del tables["layer"]
        if len(tables["op"]) == len(tables["shape"]):
            del tables["op"]
        shown = {}
        for name, table in tables.items():
            kept = sorted(sorted(range(len(table)), key=lambda at: -table[at]["latency_us"])[:top])
            title = f"By {name}" + f": the {len(kept)} slowest of {len(table)}" * (len(kept) < len(table))
            shown[name] = title, Table(table[at] for at in kept)
        trust = Table(row for row in self.trust if not top or row["percent"] >= 0.5 or "guessed" in row["trust"])
        return shown | {"trust": ("How far to trust it", trust)} if self.kernels else {}

    def text(self, top: int | None = _TOP) -> str:
        """The report in 80 columns, with the `top` slowest rows of each table, or with all of them."""
        tables = [f"{title}\n{AS_TEXT[name](table)}" for name, (title, table) in self._tables(top).items()]
        return "\n\n".join([*tables, "\n".join(map(wrapped, self._summary()))])

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Estimate {self.latency_us:,.1f} us on {printable(self.chip.name)}, {len(self.kernels)} kernels>"

    def _repr_html_(self) -> str:
        summary = "<br>".join(escape(printable(line)) for line in self._summary())
        tables = "".join(f"<p><b>{title}</b></p>{table._repr_html_()}" for title, table in self._tables(_TOP).values())
        return f"<div><p>{summary}</p>{tables}</div>"
