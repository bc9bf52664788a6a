import multiprocessing
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pandas
import pytest

from npulab import GraphBuilder
from npulab.hw_model import (
    ConvolutionTiling,
    MatmulTiling,
    best_tilings,
    cost_change,
    estimate,
    estimate_op,
    sweep,
    tiling_front,
)
from npulab.support.errors import InputError, ShapeError

SHAPES = (1000, 768), (768, 3072)


def layer(*ops):
    b = GraphBuilder("layer")
    x = b.op("MatMul", b.input("x", "float16", ("n", 256)), np.ones((256, 256), np.float16))
    for op in ops:
        x = b.op(op, x)
    return b.build(x)


def test_one_op_costs_what_its_graph_does():
    assert (
        estimate_op("MatMul", (64, 256), (256, 256)).latency_us == estimate(layer(), shapes={"x": (64, 256)}).latency_us
    )
    assert estimate_op("MatMul", *SHAPES, warm=True).latency_us < estimate_op("MatMul", *SHAPES).latency_us
    with pytest.raises(ShapeError, match="cannot multiply"):
        estimate_op("MatMul", (3, 4), (5, 6))


@pytest.mark.parametrize(
    "query, message",
    [
        (lambda: estimate_op("MatMul", [64, 256], [256, 256]), "a shape is a tuple"),
        (lambda: sweep("Relu", [(1024,)]), "a shape is a tuple"),
        (lambda: MatmulTiling(16, 16, 16, 16, double_buffer=2), "True or False"),
        (lambda: MatmulTiling((16, 16), 16, 16, 16), "m must be whole"),
        (lambda: estimate(layer(), tilings=MatmulTiling(16, 16, 16, 16)), "names of kernels"),
        (lambda: estimate(layer(), shapes={"x": (8, 256)}, precision="fp16"), "such as float16"),
        (lambda: cost_change(estimate_op("Relu", (8,), chip="950pr"), layer()), "two graphs or two estimates"),
    ],
)
def test_a_query_that_would_mislead_is_refused(query, message):
    with pytest.raises(InputError, match=message):
        query()


def test_the_tilings_of_a_convolution_are_not_those_of_its_conversions():
    cost = estimate_op("Conv", (8, 16, 224, 224), (16, 16, 1, 1))
    assert max(cost.kernels, key=lambda kernel: kernel.latency_us).op == "TransData"
    assert "pays for its own TransData" in str(cost)
    assert isinstance(best_tilings(cost, 1)[0]["tiling"], ConvolutionTiling)


def test_the_best_tilings_cost_what_is_listed():
    cost = estimate_op("MatMul", *SHAPES)
    rows = best_tilings(cost, 4)
    times = [row["latency_us"] for row in rows]
    assert len({row["tiling"] for row in rows}) == 4 and times == sorted(times) and times[0] == cost.latency_us
    assert times == [estimate_op("MatMul", *SHAPES, tiling=row["tiling"]).latency_us for row in rows]


@pytest.mark.parametrize("op, shapes, buffer", [("MatMul", SHAPES, "l1"), ("Softmax", [(4096, 1000)], "ub")])
def test_the_front_is_what_smaller_buffers_would_reach(op, shapes, buffer):
    front = tiling_front(estimate_op(op, *shapes), buffer)
    assert len(front) > 3 and front[-1]["latency_us"] == estimate_op(op, *shapes).latency_us
    for row in front:
        chip = f"910b2,{buffer}_bytes={row[f'{buffer}_bytes']}"
        assert estimate_op(op, *shapes, chip=chip).latency_us == row["latency_us"]


def test_the_change_that_a_pass_made():
    shapes = {"x": (64, 256)}
    before, after = layer("Neg", "Neg", "Relu"), layer("Relu")
    neg, total = cost_change(before, after, shapes=shapes)
    assert (neg["op"], neg["kernels_before"], neg["kernels_after"]) == ("Neg", 2, 0)
    saved = estimate(after, shapes=shapes).latency_us - estimate(before, shapes=shapes).latency_us
    assert total["change_us"] == pytest.approx(saved) == pytest.approx(neg["change_us"])


def test_a_sweep_is_a_table_for_pandas():
    table = sweep("Add", [[(n,), (n,)] for n in (10**3, 10**7)], chips=["910b2", "950pr"], ub_bytes=[32, "1 MiB"])
    frame = pandas.DataFrame(table)
    assert len(frame) == 8 and frame.ub_bytes.tolist() == [32, 2**20] * 4
    assert frame.trust[1] == "extrapolated"
    assert frame.error[::2].str.contains("does not fit UB").all()
    assert frame.latency_us[7] == estimate_op("Add", (10**7,), (10**7,), chip="950pr,ub_bytes=1MiB").latency_us
    with pytest.raises(InputError, match="ub_bytes must be a list"):
        sweep(layer(), ub_bytes=5)


class Failing(Executor):
    """Runs two cases, and then fails as a pool does when a worker dies."""

    def __init__(self, failure):
        self.failure, self.count = failure, 0

    def submit(self, function, *arguments):
        self.count += 1
        future = Future()
        future.set_result(function(*arguments)) if self.count <= 2 else future.set_exception(self.failure)
        return future


def test_a_sweep_gives_the_same_rows_on_any_executor():
    def rows(executor):
        return sweep(layer("Relu"), [{"x": (n, 256)} for n in (1, 64, 4096)], executor=executor)

    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert rows(None) == rows(threads) == rows(processes) == rows(Failing(BrokenProcessPool()))
    assert [row.get("error") for row in rows(Failing(OSError("lost")))] == [None, None, "OSError: lost"]


def test_an_interrupted_sweep_keeps_its_rows(monkeypatch):
    def interrupted(graph, chip, shapes, precision):
        if shapes["x"][0] == 3:
            raise KeyboardInterrupt
        return estimate(graph, chip, shapes)

    monkeypatch.setattr("npulab.hw_model.sweeps.estimate", interrupted)
    with pytest.warns(UserWarning, match="after 2 of 4"):
        assert [row["x"][0] for row in sweep(layer(), [{"x": (n, 256)} for n in (1, 2, 3, 4)])] == [1, 2]
