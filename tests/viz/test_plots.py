import itertools
import json
from collections import defaultdict

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from pictures import ODD_NAMES, oddly_named, texts

import npulab
from npulab import viz
from npulab.hw_model import Calibration, Table, estimate_op
from npulab.support.text import printable

OF_AN_ESTIMATE = ["plot_roofline", "plot_timeline", "plot_memory", "plot_buffers"]


def extents(axes):
    return [tuple(path.get_extents().extents) for path in axes.collections[0].get_paths()]


@pytest.fixture(scope="module")
def cost():
    return npulab.estimate(npulab.load("demo:transformer"), shapes={"x": (64, 32, 64)})


def test_the_roofline_has_a_dot_for_each_kernel(cost):
    dots = viz.plot_roofline(cost).axes[0].collections[0].get_offsets()
    assert len(dots) == len(cost.kernels) and (dots > 0).all()


def test_a_matmul_lies_where_its_shape_says_and_under_its_roof():
    product = estimate_op("MatMul", (1024, 2048), (2048, 512))
    axes = viz.plot_roofline(product).axes[0]
    flops, nbytes = 2 * 1024 * 2048 * 512, 2 * (1024 * 2048 + 2048 * 512 + 1024 * 512)
    ((x, y),) = axes.collections[0].get_offsets()
    assert (x, y * 1e9) == pytest.approx((flops / nbytes, flops / (product.latency_us * 1e-6)))
    assert y < max(axes.lines[-1].get_ydata()) == pytest.approx(2 * 16**3 * 24 * product.chip.clock_mhz / 1e3)


def test_the_memory_plot_has_each_block_at_its_offset():
    b = npulab.GraphBuilder("two")
    x = b.input("x", "float32", (32, 32))
    cost = npulab.estimate(b.build(y=b.op("Transpose", b.op("Transpose", x, name="t"))))
    x, t, y = (cost.memory.offsets[name] / 1024 for name in "xty")
    expected = [(-0.5, x, 0.5, x + 4), (-0.5, t, 1.5, t + 4), (0.5, y, 1.5, y + 4)]
    assert sorted(extents(viz.plot_memory(cost).axes[0])) == sorted(expected)


def test_buffer_bars_are_shares_of_the_chip(cost):
    for axes in viz.plot_buffers(cost).axes:
        name = axes.get_ylabel().lower()
        assert max(top for *_, top in extents(axes)) == cost.peak_bytes[name] / cost.chip.buffers[name]


def test_the_tiles_of_an_observation():
    b = npulab.TileBuilder("copy")
    tile = b.op(
        "tile.CopyIn", b.input("x", "float32", (8, 8)), from_offset=(0, 0), shape=(8, 8), memory="ub", address=64
    )
    graph = b.build(y=b.op("tile.CopyOut", b.op("tile.Alloc", dtype="float32", shape=(8, 8)), tile, to_offset=(0, 0)))
    (seen,) = npulab.observe_tiles(graph, {"x": np.ones((8, 8), np.float32)}).values()
    (axes,) = viz.plot_buffers(seen).axes
    assert [(bottom, top) for _, bottom, _, top in extents(axes)] == [(64, 320)]
    with pytest.raises(npulab.InputError, match="no tile on core 3"):
        viz.plot_buffers(seen, core=3)


def test_the_trace_adds_up_to_the_estimate_and_no_track_overlaps(cost, tmp_path):
    viz.save_trace(cost, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[names[event["tid"]]].append((round(event["ts"] * 1000), round(event["dur"] * 1000)))
    assert sum(time for _, time in tracks["kernel"]) / 1000 == pytest.approx(cost.latency_us, abs=0.001)
    for pipe in ("mte2", "cube", "vector", "mte3"):
        busy = sum(kernel.cost.pipe_us.get(pipe, 0) for kernel in cost.kernels)
        assert sum(time for _, time in tracks[pipe]) / 1000 == pytest.approx(busy, rel=0.01)
    for slices in tracks.values():
        assert all(start + time <= later for (start, time), (later, _) in itertools.pairwise(slices))
    assert len(extents(viz.plot_timeline(cost).axes[0])) == sum(map(len, tracks.values()))


def test_a_calibration_plots_predicted_against_measured():
    points = [
        {"test": "cross-validated", "kind": "matmul", "measured_us": t, "predicted_us": 1.1 * t} for t in (10, 90)
    ]
    plot = viz.plot_calibration(Calibration(npulab.load_chip(), Table(points), {}))
    np.testing.assert_allclose(plot.axes[0].collections[0].get_offsets(), [(10, 11), (90, 99)])
    assert plot.legends[0].get_texts()[0].get_text() == "matmul: median error 10%"
    assert DisplayFormatter().format(plot)[0]["image/png"]


@pytest.mark.parametrize("name", OF_AN_ESTIMATE)
def test_names_stay_text(name, tmp_path):
    odd = "".join(ODD_NAMES[2:4])
    getattr(viz, name)(npulab.estimate(oddly_named(odd))).save(tmp_path / "plot.svg")
    assert any(printable(odd) in line for line in texts((tmp_path / "plot.svg").read_bytes()))


@pytest.mark.parametrize("name", OF_AN_ESTIMATE)
def test_nothing_to_plot_is_said_and_a_graph_is_refused(name):
    graph = npulab.Graph("nothing", (), (), ())
    assert getattr(viz, name)(npulab.estimate(graph)).axes[0].texts[0].get_text().startswith("the graph ")
    with pytest.raises(npulab.InputError, match="not Graph"):
        getattr(viz, name)(graph)
