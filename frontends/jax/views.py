"""A jaxpr spells out every broadcast and transpose. A view puts them off, and most are then never needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.ir import Array, DType, Emitter, Node, TensorType, Value
from npulab.ir.core.dtypes import frozen_copy


@dataclass(frozen=True)
class View:
    """A tensor as JAX sees it, stored as a value whose axes may be in another order, missing, or of size 1."""

    value: Value
    axes: tuple[int | None, ...]  # the axis that each stored one stands for; None for a spare one of size 1
    shape: tuple[int, ...]

    @staticmethod
    def of(value: Value, order: Sequence[int] | None = None) -> View:
        """All of a value, whose axes stand for those in `order`."""
        sizes = sizes_of(value)
        axes = tuple(range(len(sizes)) if order is None else order)
        return View(value, axes, tuple(sizes[axes.index(axis)] for axis in range(len(axes))))

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def order(self) -> list[int]:
        """The order of the axes in which the view is had without a transpose."""
        stored = [axis for axis in self.axes if axis is not None]
        remaining = iter(stored)
        return [next(remaining) if axis in stored else axis for axis in range(self.rank)]

    @property
    def scalar(self) -> Any:
        """The one number that a constant holds throughout, if it is stored as one; else None."""
        return None if self.value.data is None or self.value.data.size != 1 else self.value.data.item()

    def moved(self, places: Mapping[int, int], shape: Sequence[int]) -> View:
        """Each axis in its new place. One that has no place must have size 1, and new axes are broadcast."""
        return View(self.value, tuple(None if axis is None else places.get(axis) for axis in self.axes), tuple(shape))


def sizes_of(value: Value) -> tuple[int, ...]:
    return value.type.static_shape


class Writer:
    """Emits nodes under the current layer's path. A constant that is only rearranged stays one, and keeps its name."""

    def __init__(self, outer: Writer | None = None) -> None:
        self.emitter = Emitter()
        self.scope: str = outer.scope if outer else ""
        # The name that each constant should have if it is still read at the end. Only a weight has an entry.
        self.weights: dict[str, str] = outer.weights if outer else {}
        self.makers: dict[str, Node] = {}
        self._made: dict[object, Value] = {}
        if outer:
            self.emitter.value_names, self.emitter.node_names = outer.emitter.value_names, outer.emitter.node_names

    def ops(self, op: str, *inputs: Any, outputs: int | None = None, **attrs: Any) -> tuple[Value, ...]:
        node = self.emitter.add(op, inputs, attrs, name=f"{self.scope}/{op}" if self.scope else op, outputs=outputs)
        self.makers.update((value.name, node) for value in node.outputs)
        return node.outputs

    def op(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        return self.ops(op, *inputs, **attrs)[0]

    def constant(self, array: Any, dtype: Any = None, weight: str | None = None) -> Value:
        # A copy, since the caller's array may change or be donated later.
        data = array if isinstance(array, TensorType) else frozen_copy(np.asarray(array, dtype))
        value = self.emitter.constant(data, name="const")
        if weight is not None:
            self.weights[value.name] = weight
        return value

    def maker(self, value: Value, op: str) -> Node | None:
        node = self.makers.get(value.name)
        return node if node and node.op == op else None

    def _rearranged(self, x: Value, shape: Iterable[int], move: Callable[[Array], Array]) -> Value:
        data = TensorType(x.dtype, shape) if x.data is None else move(x.data)
        return self.constant(data, weight=self.weights.get(x.name))

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.dtype == dtype:
            return x
        if x.data is not None and x.name not in self.weights and x.dtype.kind in "biu":
            return self.constant(x.data.astype(dtype))
        # JAX never saturates, and ONNX allows the attribute for 8-bit floats alone.
        return self.op("Cast", x, to=dtype, saturate=int(not np.dtype(dtype).name.startswith("float8")))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        while sizes_of(x) != tuple(shape) and (earlier := self.maker(x, "Reshape")):
            x = earlier.operands[0]
        if sizes_of(x) == tuple(shape):
            return x
        if (key := ("Reshape", x.name, tuple(shape))) not in self._made:
            if x.is_constant:
                self._made[key] = self._rearranged(x, shape, lambda data: data.reshape(shape))
            else:
                self._made[key] = self.op("Reshape", x, np.array(shape, np.int64), allowzero=int(0 in shape))
        return self._made[key]

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        if earlier := self.maker(x, "Transpose"):
            return self.transpose(earlier.operands[0], [earlier.attrs["perm"][axis] for axis in order])
        if (key := ("Transpose", x.name, tuple(order))) not in self._made:
            if x.is_constant:
                shape = [sizes_of(x)[axis] for axis in order]
                self._made[key] = self._rearranged(x, shape, lambda data: data.transpose(order))
            else:
                self._made[key] = self.op("Transpose", x, perm=order)
        return self._made[key]

    def slice(self, x: Value, cuts: Mapping[int, range]) -> Value:
        cuts = {axis: cut for axis, cut in cuts.items() if cut != range(sizes_of(x)[axis])}
        if not cuts:
            return x
        if x.is_constant:
            kept = [cuts.get(axis, range(size)) for axis, size in enumerate(sizes_of(x))]
            return self._rearranged(x, map(len, kept), lambda data: data[np.ix_(*kept)])
        ends = [cut.stop if cut.stop >= 0 else -sizes_of(x)[axis] - 1 for axis, cut in cuts.items()]
        starts, steps = [cut.start for cut in cuts.values()], [cut.step for cut in cuts.values()]
        return self.op("Slice", x, starts, ends, list(cuts), steps)

    def flip(self, x: Value, axes: Sequence[int]) -> Value:
        return self.slice(x, {axis: range(sizes_of(x)[axis])[::-1] for axis in axes})

    def pad(self, x: Value, amounts: Sequence[Sequence[int]], fill: Any = 0) -> Value:
        """Pad each axis before and after. A negative amount cuts."""
        if any(amount > 0 for pair in amounts for amount in pair):
            pads = [max(pair[end], 0) for end in (0, 1) for pair in amounts]
            x = self.op("Pad", x, pads, fill if isinstance(fill, Value) else self.constant(fill, x.dtype))
        kept = [range(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(sizes_of(x), amounts)]
        return self.slice(x, dict(enumerate(kept)))

    def narrow(self, view: View, order: Sequence[int], trim: bool = False) -> Value:
        """The view with its axes in an order, and size 1 where it is broadcast. `trim` drops needless leading 1s."""
        x, stored = view.value, sizes_of(view.value)
        sizes = dict(zip(view.axes, stored))
        shape = [sizes.get(axis, 1) for axis in order]
        while trim and shape[:1] == [1] and (x.is_constant or len(shape) > len(stored)):
            del shape[0]
        wide = [order.index(axis) for axis, size in zip(view.axes, stored) if size != 1 and axis is not None]
        if wide != sorted(wide):
            places = [-1 if axis is None else order.index(axis) for axis in view.axes]
            x = self.transpose(x, sorted(range(len(stored)), key=places.__getitem__))
        return self._without_kept_axes(x, shape) or self.reshape(x, shape)

    def _without_kept_axes(self, x: Value, shape: Sequence[int]) -> Value | None:
        node = self.makers.get(x.name)
        if not node or not node.op.startswith("Reduce") or not node.attrs["keepdims"] or x.rank == len(shape):
            return None
        axes = node.operands[1].elements or ()
        if [size for axis, size in enumerate(sizes_of(x)) if axis not in axes] != list(shape):
            return None
        if (key := ("dropped", x.name)) not in self._made:
            self._made[key] = self.op(node.op, *node.operands, keepdims=0)
        return self._made[key]

    def full(self, view: View, order: Sequence[int] | None = None) -> Value:
        """Every element of the view, with its axes in an order: by default JAX's."""
        order = range(view.rank) if order is None else order
        x, shape = self.narrow(view, order), tuple(view.shape[axis] for axis in order)
        return x if sizes_of(x) == shape else self.op("Expand", x, np.array(shape, np.int64))

    def grouped(self, view: View, *groups: Sequence[int]) -> Value:
        """The view with each group of its axes merged into one."""
        x = self.full(view, [axis for group in groups for axis in group])
        return self.reshape(x, [math.prod(view.shape[axis] for axis in group) for group in groups])

    def aligned(self, views: Sequence[View], shape: tuple[int, ...]) -> tuple[list[Value], tuple[int | None, ...]]:
        """Operands for an op that broadcasts, laid out like the largest of them, and the axes of its result."""
        tensors = [view for view in views if view.scalar is None] or [views[0]]
        lead = max(tensors, key=lambda view: (not view.value.is_constant, view.value.type.size, len(view.axes)))
        if all(view.axes == lead.axes for view in tensors):
            return [view.value if view in tensors else self.reshape(view.value, ()) for view in views], lead.axes
        order = View(lead.value, lead.axes, shape).order
        values = [self.narrow(view, order, trim=True) for view in views]
        return values, tuple(order[len(order) - max(len(sizes_of(value)) for value in values) :])
