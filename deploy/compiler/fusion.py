"""Groups nodes into the kernels that the vendor's compiler makes of them.

A matmul, a convolution or attention takes the steps that load it, and those that finish its result. What remains falls
into runs of vector ops. Where the cube can hand a tile to the vector unit, a run that only finishes one product's
result joins that product. The 910B's units meet only in L2, and its profiles show such runs as kernels of their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from npulab.hw_model.allocation.sizes import is_view, known_values
from npulab.hw_model.fused_nodes.loading import loading_steps, may_fuse, runs_on_cube, widens
from npulab.hw_model.fused_nodes.naming import what_it_does
from npulab.ir import Graph, Node, Trait, Value, has_trait
from npulab.ir.build.outlining import outlined
from npulab.ir.core.layout import QUANTIZERS, uses_layouts
from npulab.passes.graph.matching import AFFINE

# What the cube does to a tile on its way out.
_ON_THE_WAY_OUT = (*AFFINE, *QUANTIZERS, "BatchNormalization", "Cast", "Relu", "LeakyRelu", "Clip")
# More would not leave UB room for tiles of a useful size.
_LONGEST_RUN = 32


@dataclass(eq=False)
class _Run:
    """Vector ops that share one loop. It grows only while nothing outside has read its values, so no cycle forms."""

    nodes: list[Node]
    size: int  # of its largest tensor
    rows: set[int] = field(default_factory=set)  # the lengths that it reduces over
    norms: int = 0
    is_open: bool = True

    def joined(self, other: _Run) -> _Run | None:
        both = _Run(
            self.nodes + other.nodes, max(self.size, other.size), self.rows | other.rows, self.norms + other.norms
        )
        return both if len(both.rows) < 2 and both.norms < 2 and len(both.nodes) <= _LONGEST_RUN else None


def fused(graph: Graph, vector_epilogues: bool) -> Graph:
    """Each kernel of several nodes becomes one, which carries them as its decomposition and runs where the last did."""
    known = known_values(graph)
    free = {node for node in graph.nodes if may_fuse(node, graph) and node.output.name not in known}
    loads = loading_steps(graph, compiled=True)
    loading = {step for steps in loads.values() for step in steps}
    free -= loading
    products: dict[str, list[Node]] = {}  # by the name of their last value
    for node in graph.nodes:
        if node in free and runs_on_cube(node):
            nodes = [*loads.get(node, ()), node, *_way_out(node, graph, free, known)]
            products[nodes[-1].output.name] = nodes
            free.difference_update(nodes)
    kernels = list(products.values())
    for run in _runs(graph, free):
        if vector_epilogues and (finished := _finished_by(run, products, graph)):
            products.pop(finished).extend(run)
        else:
            kernels.append(run)
    places = {node: place for place, node in enumerate(graph.nodes)}
    ends = {max(nodes, key=places.__getitem__): sorted(nodes, key=places.__getitem__) for nodes in kernels}
    grouped = {node for nodes in kernels for node in nodes}
    ordered = (ends.get(node, [node]) for node in graph.nodes if node in ends or node not in grouped)
    kept = (node for nodes in ordered for node in (_as_kernel(nodes, loading, graph) if nodes[1:] else nodes))
    return replace(graph, nodes=tuple(kept))


def _way_out(product: Node, graph: Graph, free: Set[Node], known: Set[str]) -> list[Node]:
    """Bias, rescale, simple activation and Cast. Attention and a batch of matmuls can store their heads strided."""
    steps: list[Node] = []
    value = product.output
    is_attention = has_trait(product, Trait.ATTENTION)
    has_heads = is_attention or (product.op == "MatMul" and all((v.rank or 0) > 2 for v in product.operands))
    is_in_order = not is_attention  # and so able to take more arithmetic
    while value not in graph.outputs and len(readers := graph.consumers[value.name]) == 1 and readers[0] in free:
        (step,) = readers
        if has_heads and _moves_rows(step):
            has_heads = is_in_order = False
        elif not is_view(step):
            is_plain = step.op in _ON_THE_WAY_OUT and _is_elementwise(step) and is_in_order
            are_parameters = all(v is value or v.name in known or _is_smaller(v, value) for v in step.operands)
            if not (is_plain and are_parameters and _size(step.output) == _size(value)):
                break
        steps.append(step)
        value = step.output
    # A vector kernel that follows had better read the narrow tensor.
    while any(widens(step) or step.op == "DequantizeLinear" for step in [s for s in steps if not is_view(s)][-1:]):
        steps.pop()
    return steps


def _runs(graph: Graph, free: Set[Node]) -> list[list[Node]]:
    homes: dict[str, _Run] = {}
    for node in graph.nodes:
        feeders = list(dict.fromkeys(homes[value.name] for value in node.operands if value.name in homes))
        if node in free and (run := _run_of(node)):
            # Integers are what is stored, so a dequantizer belongs to its reader.
            for feeder in (each for each in feeders if each.is_open and node.op != "DequantizeLinear"):
                # A small result that others need too, such as a mask, is made once and not in each reader.
                is_shared = feeder.size < run.size and _results([*feeder.nodes, node], graph, but=node)
                run = (None if is_shared else feeder.joined(run)) or run
            if len(run.nodes) > 1 or not is_view(node):
                homes.update((value.name, run) for each in run.nodes for value in each.outputs)
        for feeder in feeders:
            feeder.is_open = False
    return [run.nodes for run in dict.fromkeys(homes.values())]


def _run_of(node: Node) -> _Run | None:
    """The node as a run of its own, if it can be part of one."""
    x, size = node.operands[0], max(map(_size, (*node.operands, *node.outputs)))
    if _is_elementwise(node):
        return _Run([node], size)
    if uses_layouts(node) or not x.rank:
        return None
    shape, last = x.type.static_shape, x.rank - 1
    axis = node.attrs["axis"] % x.rank if isinstance(node.attrs.get("axis"), int) else None
    if is_view(node) or _moves_rows(node) or node.op == "Expand" or (node.op == "Concat" and axis == last):
        return _Run([node], size)
    if node.op in ("Slice", "Split"):
        return _Run([node], sum(map(_size, node.outputs))) if node.output.type.static_shape[:-1] == shape[:-1] else None
    if has_trait(node, Trait.NORMALIZATION) and axis == last:
        return _Run([node], size, {shape[-1]}, norms=1)
    is_row_reduction = node.op.startswith("Reduce") and node.operands[-1].elements in ((last,), (-1,))
    return _Run([node], size, {shape[-1]}) if is_row_reduction and len(node.operands) == 2 else None


def _finished_by(run: Sequence[Node], products: dict[str, list[Node]], graph: Graph) -> str | None:
    """The product's result that the run turns into one like it, reading little else but a residual."""
    if not all(_is_elementwise(node) or is_view(node) for node in run):
        return None
    results = _results([node for node in run if not is_view(node)], graph, through=set(run))
    made = {value.name for node in run for value in node.outputs}
    reads = [(value, node) for node in run for value in node.operands if value.name not in made]
    for value in reversed([value for value, _ in reads if value.name in products]):
        is_its_own = value not in graph.outputs and set(graph.consumers[value.name]) <= set(run)
        reads_little = all(v is value or node.op == "Add" or _is_smaller(v, value) for v, node in reads)
        last = next(node for node in reversed(products[value.name]) if not is_view(node))
        takes_more = not has_trait(last, Trait.ATTENTION | Trait.MOVEMENT)
        follows = all(value in node.operands or any(v.name in made for v in node.operands) for node in run)
        if (
            is_its_own
            and follows
            and reads_little
            and takes_more
            and [_size(each) for each in results] == [_size(value)]
        ):
            return value.name
    return None


def _as_kernel(nodes: Sequence[Node], loading: Set[Node], graph: Graph) -> Iterator[Node]:
    """One node for the work. Views that others read stay outside it, where they cost nothing."""
    if sum(not is_view(node) for node in nodes) < 2:
        yield from nodes
        return
    members, outside = set(nodes), set[Node]()
    needed: set[str] = set()
    inside, results = list[Node](), list[Value]()
    for node in reversed(nodes):
        leaving = [
            value
            for value in node.outputs
            if node not in loading
            and (value in graph.outputs or any(n in outside or n not in members for n in graph.consumers[value.name]))
        ]
        if leaving and is_view(node):
            outside.add(node)
        else:
            results[:0] = leaving
        if not is_view(node) or node.output.name in needed:
            inside.insert(0, node)
            needed.update(value.name for value in node.operands)
    main = next(filter(runs_on_cube, inside), None) or next((n for n in inside if _reduces(n)), inside[-1])
    yield outlined(main.name, what_it_does(inside), inside, results, graph.level)
    yield from (node for node in nodes if node in outside)


def _results(
    nodes: Sequence[Node], graph: Graph, but: Node | None = None, through: Set[Node] = frozenset()
) -> list[Value]:
    """The values of these nodes that the rest of the graph needs, directly or by way of the views among `through`."""
    members = set(nodes)

    def leaves(value: Value) -> bool:
        readers = [each for each in graph.consumers[value.name] if each not in members]
        return value in graph.outputs or any(each not in through or leaves(each.output) for each in readers)

    return [value for node in nodes if node is not but for value in node.outputs if leaves(value)]


def _is_elementwise(node: Node) -> bool:
    is_affine = node.op == "BatchNormalization" and not node.attrs["training_mode"]
    return has_trait(node, Trait.ELEMENTWISE) or node.op in QUANTIZERS or is_affine


def _reduces(node: Node) -> bool:
    return has_trait(node, Trait.NORMALIZATION | Trait.REDUCTION)


def _moves_rows(node: Node) -> bool:
    perm = node.attrs["perm"] if node.op == "Transpose" else None
    return perm is not None and perm[-1:] == (len(perm) - 1,)


def _size(value: Value) -> int:
    return (value.type.origin or value.type).size


def _is_smaller(parameter: Value, result: Value) -> bool:
    """For a single row, only its rank tells a bias or a scale from a second operand."""
    ranks = [len(value.type.origin_shape or ()) for value in (parameter, result)]
    return _size(parameter) < _size(result) or ranks[0] < ranks[1]
