"""Turns a run of tensor nodes into one kernel.Fused node."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from npulab.ir import Node, TensorType, Value
from npulab.ir.core.layout import plain_node
from npulab.ir.core.limits import MAX_RANK
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.ir.loop_nest.nest import BROADCAST, FUSED, LOAD, REDUCTIONS, SCALAR, STORE, View, dense_strides
from npulab.passes.kernel.formulas import sketch_of
from npulab.passes.kernel.sketch import Loop, NoSharedLoops, Sketch, SketchNode, current


def _plain(nodes: Sequence[Node]) -> list[Node]:
    return [plain_node(node) if any(v.type.origin for v in (*node.operands, *node.outputs)) else node for node in nodes]


def share_loops(nodes: Sequence[Node]) -> bool:
    """Whether the nodes can run as one kernel."""
    try:
        _loop_order(sketch_of(_plain(nodes)).steps)
    except NoSharedLoops:
        return False
    return True


def narrow_values(nodes: Sequence[Node]) -> set[str]:
    """The values that lack a loop which is not reduced. Stored from this kernel, each would be written many times."""
    sketch = sketch_of(_plain(nodes))
    kept = {loop for step in sketch.steps for loop in current(step.loops)}.difference(*_reduced(sketch.steps))
    return {name for name in sketch.made if kept.difference(current(sketch.terms[name].loops))}


def _reduced(steps: Sequence[SketchNode]) -> set[frozenset[Loop]]:
    reductions = [step for step in steps if step.op in REDUCTIONS]
    return {frozenset(current(step.inputs[0].loops)).difference(current(step.loops)) for step in reductions}


def _loop_order(steps: Sequence[SketchNode], preferred: Iterable[Sequence[Loop]] = ()) -> list[Loop]:
    """All the loops, with the reduced ones innermost."""
    spans = {step: current(step.loops) for step in steps}
    everything = {loop for loops in spans.values() for loop in loops}
    # Unless one tensor spans them all, the kernel would loop over a product that none of its ops has.
    order = next((loops for loops in (*preferred, *spans.values()) if len(loops) == len(everything)), None)
    reduced = _reduced(steps)
    repeats_a_loop = any(len(set(loops)) < len(loops) for loops in spans.values())
    if order is None or len(order) >= MAX_RANK or len(reduced) > 1 or repeats_a_loop:
        raise NoSharedLoops
    return sorted(order, key=lambda loop: any(loop in loops for loops in reduced))


def _strides(loops: Sequence[Loop], strides: Sequence[int]) -> dict[Loop, int]:
    found = {}
    for whole, stride in zip(loops, strides):
        for part in current([whole])[::-1]:
            found[part], stride = stride, stride * part.size
    return found


def _merged(
    order: Sequence[Loop], steps: Sequence[SketchNode], walks: Sequence[Mapping[Loop, int]]
) -> list[list[Loop]]:
    """Neighbouring loops become one axis where no tensor can tell them apart."""
    spans = [set(current(step.loops)) for step in steps]

    def is_seamless(outer: Loop, inner: Loop) -> bool:
        return all((outer in span) == (inner in span) for span in spans) and all(
            walk.get(outer, 0) == walk.get(inner, 0) * inner.size for walk in walks
        )

    axes: list[list[Loop]] = []
    for loop in order:
        if axes and is_seamless(axes[-1][-1], loop):
            axes[-1].append(loop)
        else:
            axes.append([loop])
    return axes


def _live_steps(sketch: Sketch, outputs: Sequence[Value]) -> list[SketchNode]:
    live = {sketch.terms[value.name].step for value in outputs}
    for step in reversed(sketch.steps):
        live.update(step.inputs if step in live else ())
    return [step for step in sketch.steps if step in live]


def fused_node(nodes: Sequence[Node], outputs: Sequence[Value]) -> Node:
    """The kernel that gives these of the nodes' values. It has the name, marks and control edges of the last node."""
    plain = _plain(nodes)
    sketch = sketch_of(plain)
    steps = _live_steps(sketch, outputs)
    stored = [current(sketch.terms[value.name].loops) for value in outputs]
    reads = {step: _strides(step.loops, step.strides) for step in steps if step.op == LOAD}
    writes = [_strides(loops, dense_strides([loop.size for loop in loops])) for loops in stored]
    axes = _merged(_loop_order(steps, stored), steps, [*reads.values(), *writes])
    sizes = [math.prod(loop.size for loop in axis) for axis in axes]
    k = KernelBuilder(nodes[-1].name, **{f"z{index}": size for index, size in enumerate(sizes)})

    def view(loops: Iterable[Loop], walk: Mapping[Loop, int] | None = None) -> View:
        spanned = set(current(loops))
        repeats = tuple(size if axis[-1] in spanned else 1 for axis, size in zip(axes, sizes))
        return View(k.axes, repeats, tuple(walk.get(axis[-1], 0) for axis in axes) if walk else dense_strides(repeats))

    sources = {step.source.name: step.source for step in steps if step.source}
    data = {name: k.data(name, value.dtype, value.type.static_shape) for name, value in sources.items()}
    # The step that finishes a tensor node takes its name, so that reports speak of the user's model.
    names = {sketch.terms[node.output.name].step: node.name for node in reversed(nodes)}
    made: dict[SketchNode, Value] = {}
    for step in steps:
        name, inputs = names.get(step, step.name), [made[each] for each in step.inputs]
        if step.source:
            made[step] = k.add(LOAD, [data[step.source.name]], view(step.loops, reads[step]), name, **step.attrs)
        elif step.op == SCALAR:
            made[step] = k.add(SCALAR, [], View((), (), ()), name, **step.attrs)
        elif step.op == BROADCAST or step.op in REDUCTIONS:
            made[step] = k.add(step.op, inputs, view(step.loops), name)
        else:
            made[step] = k.op(step.op, *inputs, name=name, **step.attrs)
    types: dict[str, TensorType] = {value.name: value.type for node in plain for value in node.outputs}
    for value, loops, walk in zip(outputs, stored, writes):
        store = k.add(STORE, [made[sketch.terms[value.name].step]], view(loops, walk), f"{value.name}/store")
        k.output(store, shape=types[value.name].static_shape, name=f"{value.name}/output")
    operands = {value.name: value for node in nodes for value in node.operands}
    last = nodes[-1]
    inputs = [operands[name] for name in sources]
    return Node(last.name, FUSED, tuple(inputs), tuple(outputs), k.nest().attrs, last.after, last.marks)
