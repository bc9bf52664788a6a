"""Prices a graph, kernel by kernel."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from npulab.hw_model.allocation.residency import L2
from npulab.hw_model.allocation.sizes import at_shapes, is_view, known_values, settle
from npulab.hw_model.allocation.subgraphs import bodies
from npulab.hw_model.fused_nodes.loading import with_loading_inside
from npulab.hw_model.fused_nodes.naming import kernel_op
from npulab.hw_model.report import Estimate
from npulab.hw_model.results.kernel import Kernel
from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.chip_file import ChipLike, load_chip
from npulab.hw_model.templates.kernel_cost import FitError, KernelCost
from npulab.hw_model.templates.search import price
from npulab.hw_model.templates.trust import Trust, main_dtype, trust
from npulab.hw_model.templates.work import Tiling
from npulab.hw_model.workloads.describe import describe
from npulab.hw_model.workloads.in_place import cache_write, new_rows
from npulab.hw_model.workloads.launch import Launch, logical
from npulab.ir import DType, Graph, Node, Shapes, Value
from npulab.ir.analysis.inference import map_values
from npulab.ir.core import marks
from npulab.ir.core.dtypes import FLOAT32, REALS, as_dtype
from npulab.ir.ops.control import CONTROL_OPS
from npulab.support.errors import InputError, UnsupportedError

_CONVERSIONS = "each convolution on plain tensors pays for its own TransData; a compiler's 2-D chains share theirs"


def estimate(
    graph: Graph,
    chip: ChipLike = "910b2",
    shapes: Shapes | None = None,
    l2_resident: Iterable[str] = (),
    *,
    precision: Any = None,
    tilings: Mapping[str, Tiling] | None = None,
) -> Estimate:
    """The latency and buffer use of a graph at any level, as it stands.

    `l2_resident` names the inputs and constants that L2 holds at the start. `precision="float16"` prices every float32
    tensor as that type. `tilings` gives kernels, by name, a tiling in place of the best one.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"estimate takes a Graph, as npulab.load gives, not {type(graph).__name__}")
    if not isinstance(tilings, Mapping | None):
        raise InputError(f"tilings maps the names of kernels to tilings, and cannot be a {type(tilings).__name__}")
    chip = load_chip(chip)
    static, assumed = at_shapes(graph, shapes)
    if precision is not None:
        static = _narrowed(static, precision_dtype(precision))
    l2 = L2(chip.l2_bytes, resident_values(static, l2_resident))
    return _estimate(with_loading_inside(static), assumed, _Walk(chip, l2, tilings or {}))


def estimate_apart(graph: Graph, chip: Chip) -> Estimate:
    """With every node a kernel of its own, as the tile level runs them: no matmul unpacks or widens as it loads."""
    return _estimate(*at_shapes(graph, None), _Walk(chip, L2(chip.l2_bytes), {}))


def _estimate(static: Graph, assumed: frozenset[str], walk: _Walk) -> Estimate:
    kernels = tuple(walk.kernels(static, assumed))
    if unused := walk.tilings.keys() - {kernel.name for kernel in kernels}:
        raise InputError(f"tilings names {min(unused)!r}, which is no kernel of the graph")
    return Estimate(walk.chip, static, kernels, dict(walk.free), tuple(dict.fromkeys(walk.notes)), assumed)


def resident_values(graph: Graph, l2_resident: Iterable[str]) -> list[Value]:
    names = [l2_resident] if isinstance(l2_resident, str) else list(l2_resident)
    if unknown := [name for name in names if name not in graph.values]:
        raise InputError(f"l2_resident names {unknown[0]!r}, which is no value of the graph")
    return [graph.values[name] for name in names]


def price_node(node: Node, chip: ChipLike = "910b2") -> list[KernelCost]:
    """What a node with static shapes would cost if it were launched alone, with nothing in L2."""
    return [_cost(node, launch, load_chip(chip), ()) for launch in describe(node)]


def _cost(node: Node, launch: Launch, chip: Chip, warm: tuple[float, ...]) -> KernelCost:
    try:
        return launch.cost(chip) if launch.cost else price(launch.work, chip, launch.tiling, warm=warm)
    except FitError as error:
        raise FitError(f"{node!r}: {error.what}", error.buffer, error.needed, error.size) from None


def precision_dtype(precision: Any) -> DType:
    try:
        dtype = as_dtype(precision)
    except UnsupportedError:
        dtype = None
    if dtype is None or dtype not in REALS:
        raise InputError(f"precision must be a float type such as float16 or bfloat16, not {precision!r}")
    return dtype


def _narrowed(graph: Graph, dtype: DType) -> Graph:
    """Only the types change: the result is for pricing, not for running."""
    if graph.level in ("kernel", "tile"):
        raise InputError(f"the precision of a graph at the {graph.level} level is fixed")

    def narrow(value: Value) -> Value:
        kept = replace(value.type, dtype=dtype) if value.dtype == FLOAT32 else value.type
        return Value(value.name, kept, value.data, identity=value.identity)  # without its offset, which no longer holds

    def convert(node: Node) -> Node:
        if node.op == "Cast" and node.operands[0].dtype == node.output.dtype:
            return replace(node, op="Identity", attrs={})
        return replace(node, attrs={**node.attrs, **{n: _narrowed(g, dtype) for n, g in node.subgraphs.items()}})

    graph = map_values(graph, narrow)
    return replace(graph, nodes=tuple(map(convert, graph.nodes)))


class _Walk:
    def __init__(self, chip: Chip, l2: L2, tilings: Mapping[str, Tiling]) -> None:
        self.chip = chip
        self.l2 = l2
        self.tilings = tilings
        self.free: Counter[str] = Counter()
        self.notes: list[str] = []

    def kernels(
        self, graph: Graph, assumed: frozenset[str], prefix: str = "", given: Sequence[str] = ()
    ) -> Iterator[Kernel]:
        known = known_values(graph, given)
        for node in graph.nodes:
            if reason := _why_free(node, known):
                self.free[reason] += 1
                self.l2.hand_on(node)
            elif node.decomposition and any(each.op in CONTROL_OPS for each in node.decomposition.walk()):
                # Branches and loops are several launches, whatever holds them.
                body = settle(node.decomposition, [value.type for value in node.operands])
                yield from (replace(each, node=node.name) for each in self.kernels(*body, f"{prefix}{node.name}/"))
            elif node.op in CONTROL_OPS:
                yield from self._control(node, known, prefix)
            elif not any(value.type.size for value in (*node.operands, *node.outputs)):
                self.notes.append(f"{node!r} has no tensors, so its time is unknown and left out")
            else:
                guessed = assumed and any(value.name in assumed for value in (*node.operands, *node.outputs))
                for launch in cache_write(node, rows) if (rows := new_rows(node)) else describe(node):
                    caveat = "a shape depends on data, and is taken at its largest" if guessed else launch.caveat
                    yield self._launch(node, launch, prefix, caveat)

    def _launch(self, node: Node, launch: Launch, prefix: str, caveat: str) -> Kernel:
        name = prefix + node.name + (launch.part and f"/{launch.part}")
        if launch.part.startswith("TransData"):
            self.notes.append(_CONVERSIONS)
        if name in self.tilings:
            launch = replace(launch, tiling=self.tilings[name])
        # A kernel that repeats finds its operands in L2 after its first run.
        again = (launch.runs - 1) / launch.runs * (sum(launch.work.read_bytes) <= self.l2.size)
        warm = tuple(max(self.l2.part(value), again) for value in launch.reads)
        cost = _cost(node, launch, self.chip, warm)
        work, dtype = launch.work, main_dtype(launch.work)
        whole = [value for value, size in zip(launch.reads, work.read_bytes) if value and 2 * size > value.type.nbytes]
        fresh = sum(size for value, size in zip(launch.reads, work.read_bytes) if not self.l2.has_seen(value))
        written = launch.reads if launch.part else node.outputs
        if (rows := new_rows(node)) and 2 * rows.type.size <= node.output.type.size:
            written = ()  # most of the cache stays where it was
            self.l2.hand_on(node)
        self.l2.use((*whole, *written), fresh + work.written_bytes)
        shapes = tuple(logical(value) for value in launch.reads if value)
        trusted = trust(self.chip, launch.kind, work, caveat, name in self.tilings)
        return Kernel(
            name,
            launch.part.rstrip(string.digits) or kernel_op(node),
            launch.kind,
            dtype,
            shapes,
            cost,
            trusted,
            warm,
            launch.runs,
            node.name,
        )

    def _control(self, node: Node, known: set[str], prefix: str) -> Iterator[Kernel]:
        """A body counts as often as it runs. Of branches that the data choose between, the dearest counts."""
        options = []
        for body in (body for body in bodies(node) if body.runs):
            inner = _Walk(self.chip, self.l2.inside(body), self.tilings)
            given = [name for name, value in body.handed.items() if value.name in known]
            path = f"{prefix}{node.name}/{body.name}/"
            kernels = [
                replace(k, runs=k.runs * body.runs, node=node.name)
                for k in inner.kernels(with_loading_inside(body.graph), body.assumed, path, given)
            ]
            options.append((body, inner, kernels))
        if options:
            body, inner, kernels = max(options, key=lambda option: sum(kernel.latency_us for kernel in option[2]))
            self.free += inner.free
            self.notes += [f"{node!r} depends on data: {body.doubt}"] * bool(body.doubt) + inner.notes
            self.l2.use(node.outputs, inner.l2.traffic)
            doubted = Trust("guessed", "how often it runs depends on data")
            yield from (replace(kernel, trust=doubted) if body.doubt else kernel for kernel in kernels)


def _why_free(node: Node, known: set[str]) -> str:
    if node.marks.get(marks.NO_TASK):
        return "no-task"
    if node.outputs and all(value.name in known for value in node.outputs):
        return "compile-time"
    if node.outputs and not any(value.type.size for value in node.outputs):
        return "empty"
    return "view" if is_view(node) else ""
