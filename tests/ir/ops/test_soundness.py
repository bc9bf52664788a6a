"""Whatever inference claims of a shape or of carried values must be what comes out of onnxruntime."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import pytest
from op_cases import expected_results, graph_of, onnx_node, session
from op_families import DATA_SIZED, FAMILIES

import npulab
from npulab.ir import OPS, SymDim, TensorType, Value, dims
from npulab.support.errors import ShapeError

BOUNDS = [-(2**63), -(2**31), -9, -3, -2, -1, 0, 1, 2, 3, 9, 2**31 - 1, 2**63 - 1]


def claims(inferred, actual, sizes):
    """Check each claim of the type against the array, and count those that are symbolic."""
    assert inferred.dtype == actual.dtype
    if inferred.shape is None:
        return 0
    assert inferred.rank == actual.ndim
    pairs = [*zip(inferred.shape, actual.shape), *zip(inferred.elements or (), actual.ravel().tolist())]
    for claim, found in pairs:
        assert dims.substitute(claim, sizes) in (None, found), f"{inferred} {inferred.elements} at {sizes}: {actual!r}"
    return sum(isinstance(claim, SymDim) for claim, _ in pairs)


class RandomGraph:
    """Shape arithmetic on inputs with symbolic sizes, and the ops that take their sizes from it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.builder = npulab.GraphBuilder("random")
        self.tensors = [self.builder.input(name, "float32", self.some(["n", "m", "n", "m", 1, 2, 3])) for name in "xy"]
        self.numbers = [self.size_of(x) for x in self.tensors]
        for _ in range(9):
            with suppress(ShapeError):
                self.numbers.append(self.number())
            with suppress(ShapeError):
                if (result := self.tensor()).shape:
                    self.tensors.append(result)

    def pick(self, *items):
        return self.random.choice(items)

    def some(self, items):
        return self.random.choices(items, k=self.pick(1, 2, 2, 3))

    def op(self, *arguments, **attrs):
        return self.builder.op(*arguments, **attrs)

    def axis(self, x):
        return self.random.randrange(-x.rank, x.rank)

    def size_of(self, x):
        return self.op("Gather", self.op("Shape", x), [self.axis(x)])

    def entry(self, constants=(-2, -1, 0, 1, 2, 3)):
        return self.pick(self.pick(*self.numbers), self.builder.constant(np.int64([self.pick(*constants)])))

    def entries(self, count, *constants):
        return self.op("Concat", *(self.entry(*constants) for _ in range(count)), axis=0)

    def number(self):
        a, b, x, op = self.pick(*self.numbers), self.entry(), self.pick(*self.tensors), self.op
        comparison = self.pick("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
        return self.pick(
            lambda: self.size_of(x),
            lambda: op("Unsqueeze", op("Size", x), [0]),
            lambda: op("ReduceProd", op("Shape", x, start=self.axis(x))),
            lambda: op(self.pick("Add", "Sub", "Mul", "Min", "Max"), *self.random.sample([a, b], 2)),
            lambda: op(self.pick("Div", "Mod"), a, self.entry((-3, -1, 2, 3))),
            lambda: op(self.pick("Neg", "Abs"), b),
            lambda: op("Where", op(comparison, a, b), a, self.entry()),
            lambda: (
                op("Cast", op("Cast", op("Mul", a, self.pick(1, 2**30)), to=self.pick(1, 3, 6, 9)), to=7)
                if self.pick(0, 1)
                else op("Cast", op("Pow", op("Cast", op("Abs", b), to=1), self.pick(0.5, 2.0)), to=7)
            ),
            lambda: op("Slice", op("Tile", self.entries(2), [2]), [-1], [-9], [0], [-7]),
        )()

    def tensor(self):
        x, y, op = self.pick(*self.tensors), self.pick(*self.tensors), self.op
        axis, small = self.axis(x), op("Max", op("Min", self.entry(), 5), -5)
        step = self.pick(-2, -1, 1, 1, 2, 3)
        return self.pick(
            lambda: op("Slice", x, self.entry(BOUNDS), self.entry(BOUNDS), [axis], [step]),
            lambda: op("Slice", x, self.entry(BOUNDS), self.entry(BOUNDS), [axis], [step]),
            lambda: op("Reshape", x, op("Concat", self.entry((0, 1, 2)), [-1], axis=0)),
            lambda: op("Reshape", op("Transpose", x), op("Shape", x), allowzero=self.pick(0, 1)),
            lambda: op("Flatten", x, axis=axis),
            lambda: op("Squeeze", x, self.pick(None, [axis])),
            lambda: op("Unsqueeze", x, [axis]),
            lambda: op("Concat", x, self.pick(x, y), axis=axis),
            lambda: op("Split", x, axis=axis, num_outputs=2)[self.pick(0, 1)],
            lambda: op("Add", x, y),
            lambda: op("MatMul", x, op("Transpose", self.pick(x, y))),
            lambda: op("Expand", x, op("Abs", small)),
            lambda: op("Tile", op("Flatten", x), op("Concat", [1], op("Abs", small), axis=0)),
            lambda: op("Pad", x, op("Concat", small, [self.pick(0, 2)], axis=0), None, [axis]),
            lambda: op("Resize", x, None, np.float32([self.pick(0.5, 0.7, 1.5, 2)]), axes=[axis % x.rank]),
            lambda: op("ConstantOfShape", op("Abs", small)),
            lambda: op("Cast", op("Range", *(op("Squeeze", v) for v in (small, self.size_of(x))), step), to=1),
            lambda: op("ReduceSum", x, [axis], keepdims=self.pick(0, 1)),
        )()


def copies_a_size(node, found):
    """The one known exception: a computed 0 in Reshape's target, which copies a size of the input."""
    if node.op != "Reshape" or node.attrs["allowzero"]:
        return False
    target = node.inputs[1]
    return any(isinstance(e, SymDim) and size == 0 for e, size in zip(target.elements or (), found[target.name]))


def joins_a_misfit(node, found):
    """onnxruntime's Concat skips an empty tensor whatever its shape, which ONNX does not allow."""
    if node.op != "Concat":
        return False
    return len({tuple(np.delete(found[x.name].shape, node.attrs["axis"])) for x in node.inputs}) > 1


def check_random_graph(seed, counts):
    made, kernels = RandomGraph(seed), {}
    for sizes in ({"n": n, "m": m} for n, m in [(0, 2), (1, 1), (3, 3), (2, 5), (7, 1), (4, 0)]):
        found = {
            x.name: np.ones([dims.substitute(size, sizes) for size in x.shape], x.dtype) for x in made.builder.inputs
        }
        # Node by node, so that a node that rejects these sizes takes only its own readers out of the test.
        for node in made.builder.nodes:
            found |= {value.name: value.data for value in node.operands if value.data is not None}
            if not all(value.name in found and found[value.name].size < 10**4 for value in node.operands):
                continue
            if copies_a_size(node, found) or joins_a_misfit(node, found):
                continue
            feeds = {value.name: found[value.name] for value in node.operands}
            if node.name not in kernels:
                reads, writes = [x.name if x else "" for x in node.inputs], [y.name for y in node.outputs]
                given = {key: item for key, item in node.attrs.items() if item != OPS[node.op].attributes[key].default}
                if node.op == "Cast":
                    given["to"] = onnx.helper.np_dtype_to_tensor_dtype(node.attrs["to"])
                kernels[node.name] = session([onnx_node(node.op, reads, writes, given)], feeds, writes)
            try:
                results = kernels[node.name].run(None, feeds)
            except Exception:
                continue
            for value, result in zip(node.outputs, results):
                counts[node.op] += claims(value.type, result, sizes)
                found[value.name] = result


def test_symbolic_shapes_and_carried_values_come_true():
    counts = Counter()
    for seed in range(60):
        check_random_graph(seed, counts)
    shaping = ("Slice", "Reshape", "Concat", "Split", "Pad", "Tile", "Range", "Resize", "Div", "Mod", "Where", "Cast")
    assert all(counts[op] >= 10 for op in shaping), counts


def vaguer_values(node, chance):
    """The node's inputs with sizes turned into symbols or unknowns, and ranks and constants forgotten."""
    for value in node.inputs:
        if value is None or chance.random() < 0.3:
            yield value
        else:
            shape = [chance.choice([size, None, f"s{size}", f"s{size}"]) for size in value.shape]
            yield Value(value.name, TensorType(value.dtype, None if chance.random() < 0.2 else shape))


@pytest.mark.parametrize("cases", [*FAMILIES.values(), DATA_SIZED], ids=[*FAMILIES, "data-sized"])
def test_knowing_less_never_gives_an_error_or_a_false_claim(cases):
    chance, sizes = random.Random(0), {f"s{size}": size for size in range(100)}
    for each in cases:
        (node,), results = graph_of(each)[0].nodes, expected_results(each)
        attrs = node.attrs | {"num_outputs": each.outputs} if each.op == "Split" else node.attrs
        for _ in range(25):
            for inferred, result in zip(OPS[each.op].result_types(list(vaguer_values(node, chance)), attrs), results):
                claims(inferred, result, sizes)


def test_every_op_keeps_a_symbolic_batch():
    """Soundness alone could be had by claiming nothing."""
    for each in (each for cases in FAMILIES.values() for each in cases):
        (node,) = graph_of(each)[0].nodes
        x, *others = node.inputs
        if x.data is None and x.shape:
            batched = replace(x, type=TensorType(x.dtype, ("n", *x.shape[1:])))
            for inferred in OPS[each.op].result_types([batched, *others], node.attrs):
                assert each.op == "Compress" or None not in inferred.shape, str(each)
