"""Seeded random graphs, dense in what the passes look for, run in onnxruntime before and after the pipeline."""

import random
from contextlib import suppress

import numpy as np
import pytest
from rewriting import aimed_inputs, assert_same_results, session

import npulab
from npulab.frontends.onnx import to_onnx

SEEDS = 200
END = 2**63 - 1


class Grower:
    """Each `add_` method puts a node or a few behind x. Numbers stay small whole ones, so results must be equal."""

    def __init__(self, seed):
        self.rng, self.b = random.Random(seed), npulab.GraphBuilder()
        sizes = self.rng.choice([[1, 2, 3, 4], [1, 2, 4, "n", "m"], ["n", "m", 2]])
        self.values = [
            self.b.input(name, "float32", self.rng.choices(sizes, k=self.rng.randint(1, 3))) for name in "xz"
        ]

    def graph(self):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        moves = self.rng.sample(moves, self.rng.randint(1, 5))
        for _ in range(self.rng.randint(2, 10)):
            with suppress(npulab.NpulabError):
                y = self.rng.choice(moves)(self.values[-1] if self.rng.random() < 0.8 else self.other())
                self.values += [y] if y.rank in (1, 2, 3, 4) else []
        last = self.values[-1]
        return self.b.build(y=last, size=self.b.op("Shape", last), other=self.other())

    def other(self):
        return self.rng.choice(self.values)

    def axis(self, x, extra=0):
        return self.rng.randrange(-x.rank - extra, x.rank + extra)

    def constant(self, x):
        shape = [size if isinstance(size, int) and self.rng.random() < 0.5 else 1 for size in (1, *x.shape)]
        shape = shape[self.rng.randint(0, len(shape)) :]
        numbers = self.rng.choice([[0], [1], [-2, 1, 2]])
        return np.float32(self.rng.choices(numbers, k=int(np.prod(shape)))).reshape(shape)

    def sizes(self, x, constants):
        shape = self.b.op("Shape", x)
        pieces = [self.b.op("Gather", shape, [axis]) for axis in range(x.rank)]
        if self.rng.random() < 0.3:
            self.rng.shuffle(pieces)
        if len(pieces) > 1 and self.rng.random() < 0.3:
            pieces[:2] = [self.b.op("Mul", *pieces[:2])]
        at = self.rng.randint(0, len(pieces))
        pieces[at : at + self.rng.randint(0, 1)] = [[self.rng.choice(constants)]]
        return self.b.op("Concat", *pieces, axis=0)

    def add_unary(self, x):
        return self.b.op(self.rng.choice(["Relu", "Neg", "Abs", "Identity"]), x)

    def add_clip(self, x):
        return self.b.op("Clip", x, *self.rng.choices([None, -2.0, 0.0, 1.0], k=2))

    def add_binary(self, x):
        operands = self.rng.sample([x, self.rng.choice([self.other(), self.constant(x)])], 2)
        return self.b.op(self.rng.choice(["Add", "Sub", "Mul", "Max"]), *operands)

    def add_where(self, x):
        condition = self.rng.choice([self.constant(x) > 0, self.b.op("Not", self.b.op("Less", x, 1.0))])
        return self.b.op("Where", condition, *self.rng.sample([x, self.other()], 2))

    def add_casts(self, x):
        for dtype in ["int32", *self.rng.choices(["int8", "uint8", "int16", "int64", "bool"], k=2), "float32"]:
            x = self.b.op("Cast", x, to=dtype)
        return x

    def add_transpose(self, x):
        return self.b.op("Transpose", x, perm=self.rng.sample(range(x.rank), x.rank))

    def add_transposed_binary(self, x):
        return self.add_transpose(self.add_binary(self.add_transpose(x)))

    def add_reshape(self, x):
        target = self.rng.choice([self.sizes(x, [-1, 0, 1]), self.rng.choice([[-1], [0, -1], [-1, 2], [0, 1, -1]])])
        return self.b.op("Reshape", x, target, allowzero=self.rng.random() < 0.2)

    def add_view(self, x):
        op = self.rng.choice(["Squeeze", "Unsqueeze", "Flatten"])
        return self.b.op(op, x, axis=self.axis(x)) if op == "Flatten" else self.b.op(op, x, [self.axis(x)])

    def add_expand(self, x):
        return self.b.op("Expand", x, self.rng.choice([self.sizes(self.other(), [1, 2]), [2, 1], [1], [2]]))

    def add_slice(self, x):
        start, end = self.rng.choice([0, 0, 1, 2, -1, -2]), self.rng.choice([END, END, 1, 2, 4, -1, -END])
        step = 1 if end == END else self.rng.choice([1, 1, 2, -1])
        return self.b.op("Slice", x, [start], [end], [self.axis(x)], [step])

    def add_concat(self, x):
        return self.b.op("Concat", x, self.rng.choice([x, self.other(), self.add_unary(x)]), axis=self.axis(x))

    def add_sum(self, x):
        return self.b.op("ReduceSum", x, [self.axis(x) % x.rank], keepdims=self.rng.random() < 0.3)

    def add_product(self, x):
        rows = x.shape[-1] if isinstance(x.shape[-1], int) else 2
        return self.b.op("MatMul", x, np.float32(self.rng.choices([-1, 0, 2], k=rows * 2)).reshape(rows, 2))


@pytest.mark.parametrize("first", range(0, SEEDS, 50))
def test_the_pipeline_keeps_the_results_of_random_graphs(first):
    shrunk = 0
    for seed in range(first, first + 50):
        graph = Grower(seed).graph()
        model, accepted = to_onnx(graph), []
        original = session(model)
        for feeds in aimed_inputs(graph, sizes=(0, 1, 2, 5), scales=(2,)):
            feeds = {name: np.round(array) for name, array in feeds.items()}
            with suppress(Exception):
                original.run(None, feeds)
                accepted.append(feeds)
        if accepted:
            try:
                after = npulab.optimize(graph, check=False).graph
                assert_same_results(model, after, accepted, exact=True)
            except Exception as error:
                error.add_note(f"seed {seed}:\n{graph}")
                raise
            shrunk += len(after.nodes) < len(graph.nodes)
    assert shrunk > 20
