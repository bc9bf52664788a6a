"""Small tile graphs, and ways to edit them, for the tests of the tile level."""

from dataclasses import dataclass, replace

import numpy as np

from npulab import hw_model
from npulab.ir import Graph
from npulab.passes import Pass
from npulab.passes.tile import TileBuilder

CHIP = hw_model.load_chip("910b2")
# Little room and few cores give small tensors many tiles, waves and cut rows.
SMALL = replace(
    CHIP, name="small", cube_cores=3, vector_cores=5, l1_bytes=8192, l0a_bytes=2048, l0b_bytes=2048, l0c_bytes=4096,
    ub_bytes=1536,
)  # fmt: skip


def feeds_for(graph):
    rng = np.random.default_rng(0)
    scales = {"i": 40, "u": 40}
    return {v.name: (rng.normal(size=v.shape) * scales.get(v.dtype.kind, 1)).astype(v.dtype) for v in graph.inputs}


def started(*shapes, dtype="float32", chip=CHIP):
    """A builder and its inputs."""
    b = TileBuilder("kernel", chip)
    return b, *(b.input(name, dtype, shape) for name, shape in zip("xyz", shapes))


def load(b, x, memory="ub", **attrs):
    """All of a tensor as one tile, unless the attributes say otherwise."""
    return b.op("tile.CopyIn", x, **{"from_offset": (0,) * x.rank, "shape": x.shape, "memory": memory, **attrs})


def move(b, tile, memory, **attrs):
    return b.op("tile.Move", tile, **{"from_offset": (0,) * tile.rank, "shape": tile.shape, "memory": memory, **attrs})


def store(b, tile, shape=None, name="out"):
    out = b.op("tile.Alloc", dtype=tile.dtype, shape=shape or tile.shape)
    return b.op("tile.CopyOut", out, tile, to_offset=(0,) * tile.rank, name=name)


def product(b, left, right, valid=None, name="product"):
    """The product of two tiles in L1, in L0C."""
    result = b.op("tile.Alloc", dtype="float32", shape=(left.shape[0], right.shape[1]), valid=valid, memory="l0c")
    factors = move(b, left, "l0a", valid="tail"), move(b, right, "l0b", valid="tail")
    return b.op("tile.MatMul", result, *factors, name=name)


def body_of(graph):
    return graph.nodes[0].attrs["body"]


def ops(graph, op):
    return [node.name for node in body_of(graph).walk() if node.op == op]


def edited(graph, name, **attrs):
    """The graph with new attributes on the node of that name, at any depth."""

    def edit(node):
        inner = {key: edited(body, name, **attrs) for key, body in node.subgraphs.items() if key == "body"}
        return replace(node, attrs={**node.attrs, **inner, **(attrs if node.name == name else {})})

    return replace(graph, nodes=tuple(map(edit, graph.nodes)))


@dataclass(frozen=True)
class Becomes(Pass):
    """Stands for a pass whose result was built by hand."""

    name = "becomes"
    after: Graph

    def run(self, graph, context):
        return self.after
