"""Kinds of wrong-result bug that were fixed in CANN's autofuse passes (hicann/ge), each rebuilt with its commit.

Every case is run twice: the right version must pass, and the wrong one must be refused at the named node.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

import npulab
from npulab.ir import Graph, GraphBuilder
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.ir.loop_nest.nest import LoopNest, View
from npulab.passes import EquivalenceError, Pass, PostcheckError, RewritePass
from npulab.passes.kernel import BroadcastConstToStore, KernelPass, PowSubstitution


@dataclass(frozen=True)
class LowerTo(Pass):
    """A lowering whose result is written by hand."""

    result: Graph

    def run(self, graph, context):
        return self.result


def passes(graph, each):
    result = npulab.optimize(graph, [each])
    assert result.graph is not graph and result.steps[0].verdict.status == "equivalent"


def caught(graph, each):
    """Where the checker says that the pass went wrong. Its counterexample must show that in a plain run."""
    with pytest.raises(EquivalenceError) as error:
        npulab.optimize(graph, [each])
    verdict = error.value.verdict
    expected = npulab.run(graph, verdict.counterexample)
    if verdict.difference.kind != "error":
        got = npulab.run(error.value.rejected, verdict.counterexample)
        assert not all(np.allclose(a, b, 1e-5, 0, equal_nan=True) for a, b in zip(got.values(), expected.values()))
    node, inner = verdict.location.node, verdict.location.inner
    return f"{inner} in {node}" if inner else node


def stored(k, **tensors):
    for name, tensor in tensors.items():
        k.output(k.store(tensor), name=name)
    return k.build()


@dataclass(frozen=True)
class MergeCasts(KernelPass):
    careful: bool

    def rewrite(self, node, k):
        inner = k.producer(node.operands[0], "kernel.Cast") if node.op == "kernel.Cast" else None
        if inner and (not self.careful or np.can_cast(inner.operands[0].dtype, inner.output.dtype)):
            return replace(node, inputs=inner.inputs)
        return None


def test_01_a_cast_chain_that_wraps_is_shortened():
    """bd9ed7a5e"""
    k = KernelBuilder("casts", i=8)
    x = k.load(k.data("x", "int8", (8,)))
    widened = k.op("Cast", k.op("Cast", x, to="int16"), to="int32")
    graph = stored(k, a=widened, b=k.op("Cast", k.op("Cast", x, to="uint8"), to="int16", name="wrapped"))
    passes(graph, MergeCasts(careful=True))
    assert caught(graph, MergeCasts(careful=False)) == "wrapped in casts"


@dataclass(frozen=True)
class InverseAsDivision(KernelPass):
    def rewrite(self, node, k):
        if node.op == "kernel.Pow" and k.producer(node.operands[1]).attrs["value"] == -1:
            one = k.op("Scalar", like=node, value=1, dtype=node.output.dtype)
            return k.op("Div", k.whole(one, node), node.operands[0], like=node)
        return None


def test_02_a_negative_power_of_integers_becomes_a_division():
    """5b94f624d"""
    k = KernelBuilder("powers", i=8)
    x = k.load(k.data("x", "int32", (8,)))
    graph = stored(k, a=k.op("Pow", x, 2), b=k.op("Pow", x, -1, name="inverse"))
    passes(graph, PowSubstitution())
    assert caught(graph, InverseAsDivision()) == "inverse in powers"


@dataclass(frozen=True)
class FillInTheScalarsType(KernelPass):
    def rewrite(self, node, k):
        if node.op == "kernel.Store" and k.is_scalar(node.operands[0]):
            return replace(node, inputs=(k.op("Broadcast", *node.operands, like=node),))
        return None


def test_03_the_broadcast_lacks_the_dtype_of_its_store():
    """0ea10484b"""
    k = KernelBuilder("fill", i=8)
    k.output(k.store(k.scalar(1.5), dtype="float16", name="halves"))
    passes(k.build(), BroadcastConstToStore())
    with pytest.raises(PostcheckError, match=r"'fill'.*'halves'.*cannot turn the float32 .* into float16"):
        npulab.optimize(k.build(), [FillInTheScalarsType()])


@dataclass(frozen=True)
class HoistSlices(RewritePass):
    elementwise: tuple

    def rewrite(self, node, rw):
        if node.op == "Slice" and (above := rw.producer(node.inputs[0], *self.elementwise, sole_use=True)):
            window = rw.op("Slice", above.inputs[0], *node.inputs[1:], name=f"{node.name}/hoisted")
            return rw.op(above.op, window, **above.attrs)
        return None


def test_04_a_slice_moves_above_a_transpose():
    """27d89b911"""
    b = GraphBuilder()
    turned = b.op("Relu", b.op("Transpose", b.input("x", "float32", (6, 7))))
    graph = b.build(b.op("Slice", turned, [0, 2], [3, 5], name="window"))
    passes(graph, HoistSlices(("Relu",)))
    assert caught(graph, HoistSlices(("Relu", "Transpose"))).startswith("window")


@dataclass(frozen=True)
class SliceBeforePad(RewritePass):
    edits_shared_offsets: bool
    offsets: dict = field(default_factory=dict)

    def rewrite(self, node, rw):
        if node.op != "Slice" or not (pad := rw.producer(node.inputs[0], "Pad")):
            return None
        starts, ends = node.inputs[1:]
        moved = self.offsets.get(starts.name, starts.data) - pad.inputs[1].data[0]
        if self.edits_shared_offsets:
            self.offsets[starts.name] = moved
        return rw.op("Slice", pad.inputs[0], moved, moved + ends.data - starts.data)


def test_05_padding_is_taken_twice_from_shared_offsets():
    """fdb56ae51"""
    b = GraphBuilder()
    padded, starts = b.op("Pad", b.input("x", "float32", (12,)), [2, 2]), b.constant([5])
    graph = b.build(b.op("Slice", padded, starts, [8], name="first"), b.op("Slice", padded, starts, [9], name="second"))
    passes(graph, SliceBeforePad(edits_shared_offsets=False))
    assert caught(graph, SliceBeforePad(edits_shared_offsets=True)) == "second"


def test_06_a_load_that_feeds_a_concat_is_shifted_with_the_op_behind_it():
    """917ef724f"""
    b = GraphBuilder()
    p, t = b.input("p", "float32", (3, 4)), b.input("t", "float32", (3, 8))
    graph = b.build(y=b.op("Add", b.op("Concat", p, b.op("Slice", t, [0], [4], [1]), axis=1), t))

    def scheduled(offset_of_piece):
        k = KernelBuilder("joined", rows=3, cols=4)
        p, t = k.data("p", "float32", (3, 4)), k.data("t", "float32", (3, 8))
        pieces = k.load(p), k.load(t, offset=offset_of_piece, name="right/piece")
        sums = [
            k.op("Add", piece, k.load(t, offset=at), name=side)
            for piece, at, side in zip(pieces, (0, 4), ("left", "right"))
        ]
        k.output(*(k.store(each, strides=(8, 1), offset=at) for each, at in zip(sums, (0, 4))), shape=(3, 8), name="y")
        return LowerTo(k.build())

    passes(graph, scheduled(0))
    assert caught(graph, scheduled(4)) == "right/piece in joined"


@dataclass(frozen=True)
class SpellOutBroadcast(RewritePass):
    reaches_the_gather: bool

    def rewrite(self, node, rw):
        if node.op != "Add" or node.inputs[1].shape == node.output.shape:
            return None
        picked, shared = node.inputs
        if self.reaches_the_gather:
            first_row = rw.op("Slice", rw.producer(picked).inputs[1], [0], [1], name="picked/indices")
            picked = rw.op("Expand", rw.op("Gather", shared, first_row, name="picked/row"), node.output.shape)
        return rw.op("Add", picked, rw.op("Expand", shared, node.output.shape))


def test_07_a_broadcast_is_copied_onto_a_gather_with_the_same_input():
    """b99d22da0"""
    b = GraphBuilder()
    table = b.input("table", "float32", (5,))
    graph = b.build(b.op("Add", b.op("Gather", table, b.input("ids", "int64", (3, 5)), name="picked"), table))
    passes(graph, SpellOutBroadcast(reaches_the_gather=False))
    assert caught(graph, SpellOutBroadcast(reaches_the_gather=True)).startswith("picked")


@dataclass(frozen=True)
class SinkBroadcast(KernelPass):
    stale: tuple = ()

    def rewrite(self, node, k):
        if node.op != "kernel.Tanh" or not (grow := k.producer(node.operands[0], "kernel.Broadcast")):
            return None
        small = View.of(grow.operands[0])
        kept = {name: getattr(View.of(node.output), name) for name in self.stale if k.uses(node.output) > 1}
        view = replace(View.dense(small.axes, small.repeats), **kept)
        return k.op("Broadcast", k.op("Tanh", *grow.operands, like=node, view=view, name="sunk"), like=node)


def test_08_a_node_above_a_sunk_broadcast_keeps_its_old_view():
    """a983400e9"""
    k = KernelBuilder("gate", rows=3, cols=5)
    gate = k.op("Tanh", k.broadcast(k.load(k.data("g", "float32", (5,)))))
    x = k.load(k.data("x", "float32", (3, 5)))
    graph = stored(k, a=k.op("Mul", x, gate), b=k.op("Add", x, gate))
    passes(graph, SinkBroadcast())
    with pytest.raises(PostcheckError, match=r"'gate'.*'sunk'.*repeats \[3, 5\] do not fit"):
        npulab.optimize(graph, [SinkBroadcast(stale=("repeats", "strides"))])


def test_09_two_reductions_share_one_record_of_their_axes():
    """e592b58f6"""
    b = GraphBuilder()
    x = b.input("x", "float32", (4, 4))
    graph = b.build(y=b.op("Sub", b.op("Sub", x, b.op("ReduceMax", x, [1])), b.op("ReduceSum", x, [0])))

    def fused(summed_axis):
        k = KernelBuilder("both", rows=4, cols=4)
        x = k.load(k.data("x", "float32", (4, 4)))
        shifted = k.op("Sub", x, k.reduce("Max", x, "cols"))
        return LowerTo(stored(k, y=k.op("Sub", shifted, k.reduce("Sum", x, summed_axis, name="total"))))

    passes(graph, fused("rows"))
    assert caught(graph, fused("cols")) == "total in both"


@dataclass(frozen=True)
class MeanAsSum(KernelPass):
    asks_the_input: bool

    def rewrite(self, node, k):
        if node.op != "kernel.Mean":
            return None
        flat = [axis for axis, stride in enumerate(k.nest.view(node.output).strides) if not stride]
        count = math.prod(k.nest.sizes[axis] for axis in (k.nest.reduced(node) if self.asks_the_input else flat))
        divisor = k.op("Scalar", like=node, value=count, dtype=node.output.dtype)
        return k.op("Div", k.op("Sum", *node.operands, like=node), divisor, like=node)


def test_10_a_mean_divides_by_the_size_of_a_broadcast_axis_too():
    """663772742"""
    k = KernelBuilder("spread", copies=2, rows=3, cols=5)
    mean = k.reduce("Mean", k.load(k.data("x", "float32", (3, 5))), "cols", name="average")
    graph = stored(k, y=k.broadcast(mean, "copies"))
    passes(graph, MeanAsSum(asks_the_input=True))
    assert caught(graph, MeanAsSum(asks_the_input=False)).startswith("average")


@dataclass(frozen=True)
class ScalarsThroughText(KernelPass):
    spelling: str

    def transform(self, nest, context):
        def reread(node):
            value = np.array(format(float(node.attrs["value"]), self.spelling)).astype(node.output.dtype)
            return replace(node, attrs=node.attrs | {"value": value})

        return nest.with_nodes([reread(node) if node.op == "kernel.Scalar" else node for node in nest.body.nodes])


@pytest.mark.parametrize(("rate", "epsilon", "place"), [(0.5, 1e-8, "guarded"), (1.25e-5, 0.5, "step")])
def test_11_constants_are_written_with_six_decimals(rate, epsilon, place):
    """8882a4992"""
    k = KernelBuilder("adam", i=16)
    gradient = k.load(k.data("gradient", "float32", (16,)))
    size = k.op("Add", k.op("Sqrt", k.op("Mul", gradient, gradient)), epsilon, name="guarded")
    graph = stored(k, y=k.op("Mul", k.op("Div", gradient, size), rate, name="step"))
    passes(graph, ScalarsThroughText(".9g"))
    assert caught(graph, ScalarsThroughText(".6f")) == f"{place} in adam"


def test_13_a_broadcast_operand_of_a_batched_matmul_lacks_its_batch_offset():
    """d59cdafec"""
    shapes = {"a": (2, 3, 4), "b": (2, 4, 5), "bias": (2, 1, 5)}
    b = GraphBuilder()
    left, right, bias = (b.input(name, "float32", shape) for name, shape in shapes.items())
    graph = b.build(y=b.op("Add", b.op("MatMul", left, right), bias))

    def fused(batch_stride):
        k = KernelBuilder("product", batch=2, m=3, n=5, k=4)
        left, right, bias = (k.data(name, "float32", shape) for name, shape in shapes.items())
        terms = k.op("Mul", k.load(left, ("batch", "m", "k")), k.load(right, ("batch", "k", "n")))
        biases = k.load(bias, ("batch", "n"), repeats=(2, 5), strides=(batch_stride, 1), name="biases")
        k.output(k.store(k.op("Add", k.reduce("Sum", terms, "k"), biases)), shape=(2, 3, 5), name="y")
        return LowerTo(k.build())

    passes(graph, fused(5))
    assert caught(graph, fused(0)) == "biases in product"


def test_a_fault_in_the_middle_of_a_kernel_with_merged_axes_is_found_there():
    b = GraphBuilder()
    x = b.input("x", "float32", (2, 3, 8))
    gated = b.op("Mul", b.op("Tanh", b.op("Add", x, np.arange(8, dtype="float32") / 8)), x)
    graph = b.build(b.op("Sigmoid", b.op("Sub", gated, x, name="culprit"), name="last"))
    lowered = npulab.optimize(graph, ["fuse-kernels"]).graph
    nest = LoopNest.of(lowered.node("last"))
    wrong = nest.with_nodes([replace(n, op="kernel.Add") if n.name == "culprit" else n for n in nest.body.nodes])
    lowered = replace(lowered, nodes=[replace(lowered.node("last"), attrs=wrong.attrs)])
    assert caught(graph, LowerTo(lowered)) == "culprit in last"
