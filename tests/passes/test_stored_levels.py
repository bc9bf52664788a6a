"""A lowered graph that an earlier version saved must still load, run and be priced.

Its marks and attributes are part of the file format, though the container's version does not show a change in them.
"""

from pathlib import Path

import numpy as np

import npulab


def test_a_stored_graph_with_layouts_aliases_kernels_and_tiles():
    graph = npulab.load(Path(__file__).with_name("all_levels.npug"))
    assert {"tile.Kernel", "kernel.Fused", "Concat"} <= {node.op for node in graph.nodes}
    assert graph.node("whole").marks["_no_task"]
    assert any(value.type.format == "FRACTAL_NZ" for value in graph.values.values())

    x = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
    whole = np.concatenate([x @ np.arange(15, dtype=np.float32).reshape(5, 3), np.abs(x[:, :3])])
    y = npulab.run(graph, {"x": x}, mode="memory")["y"]
    np.testing.assert_allclose(y, np.concatenate([whole, -whole], axis=1), atol=1e-5)

    seen = npulab.observe_tiles(graph, {"x": x})
    priced = {kernel.name: kernel for kernel in npulab.estimate(graph).kernels}
    for name in ("product", "size"):
        assert (seen[name].peak_bytes, seen[name].moved_bytes) == (priced[name].peak_bytes, priced[name].path_bytes)
