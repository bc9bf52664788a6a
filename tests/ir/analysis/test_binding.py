import re

import numpy as np
import pytest

import npulab
from npulab.ir import input_shapes


@pytest.mark.parametrize("tokens", [1, 4])
def test_the_shape_that_an_error_suggests_can_run(tokens):
    """Exporters label a mask by the example that they traced, so only the graph tells how long it must be."""
    b = npulab.GraphBuilder()
    keys = b.op("Concat", b.input("past", "float32", ("cached",)), b.input("new", "float32", ("tokens",)), axis=0)
    places = b.op("Range", 0, b.op("Squeeze", b.op("Shape", keys)), 1)
    graph = b.build(b.op("Mul", keys, b.op("Gather", b.input("mask", "float32", ("cached + 1",)), places)))
    with pytest.raises(npulab.InputError, match="unbound") as error:
        input_shapes(graph, {"cached": 128, "tokens": tokens})
    size = int(re.search(r"--shape mask=(\d+)$", str(error.value))[1])
    assert size == 128 + tokens
    npulab.run(graph, {name: np.ones(n, np.float32) for name, n in (("past", 128), ("new", tokens), ("mask", size))})
