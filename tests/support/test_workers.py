import multiprocessing
import os
import socket
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from npulab import InputError
from npulab.fuzz import run_campaign
from npulab.hw_model import sweep
from npulab.support.workers import Lost, run_cases


def results(function, count, executor, timeout=None):
    found = {}
    run_cases(function, {case: case for case in range(count)}, found.__setitem__, executor, timeout)
    return [found[case] for case in range(count)]


def assert_a_death_costs_one_case(executor):
    found = results(lambda case: os._exit(3) if case == 2 else 12 // (case - 1), 5, executor)
    assert found[2] == Lost("its worker died (exit status 3)", has_died=True)
    assert found[1].reason.startswith("ZeroDivisionError") and [found[0], *found[3:]] == [-12, 6, 4]


def test_a_death_costs_one_case_in_local_processes():
    assert_a_death_costs_one_case(2)


def test_a_death_costs_one_case_in_the_users_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, pytest.warns(match="lost"):
        assert_a_death_costs_one_case(pool)


def test_an_executor_that_goes_away_loses_nothing():
    release = threading.Event()

    class Closing(ThreadPoolExecutor):
        def submit(self, function, case):
            if case == 1:  # it waits behind this until it is cancelled
                super().submit(release.wait)
            if case == 2:
                self.shutdown(wait=False, cancel_futures=True)
                release.set()
            return super().submit(function, case)

    with Closing(1) as pool, pytest.warns(UserWarning, match="the executor lost"):
        assert results(lambda case: -case, 4, pool) == [0, -1, -2, -3]


def test_a_case_that_hangs_is_stopped():
    found = results(lambda case: case or time.sleep(600), 2, 1, timeout=1)
    assert found == [Lost("it did not end within 1 s"), 1]


def test_ctrl_c_ends_the_workers():
    workers = []

    def done(key, worker):
        workers.append(worker)
        raise KeyboardInterrupt  # a real SIGINT is ignored where the tests run in the background

    with pytest.raises(KeyboardInterrupt):
        run_cases(lambda case: time.sleep(60 * case) or os.getpid(), {0: 0, 1: 1}, done, 1)
    with pytest.raises(ProcessLookupError):
        os.kill(workers[0], 0)


def test_work_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent"):
        results(lambda case: lock, 1, 1)


def test_a_long_sweep_goes_on_in_local_processes(monkeypatch):
    shapes = [[(64, 64)]]
    expected = sweep("Relu", shapes)
    monkeypatch.setattr("npulab.hw_model.sweeps._SECONDS_WITHOUT_WORKERS", 0)
    monkeypatch.setattr("npulab.hw_model.estimator._estimate", None)
    assert sweep("Relu", shapes) == expected


def test_a_dask_cluster_gives_the_same_results():
    dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
    shapes = [[(n, 64)] for n in (1, 512)]

    def refuses_long_graphs(graph):
        assert len(graph.nodes) < 3
        return graph

    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
    ):
        address = cluster.scheduler_address
        assert sweep("Relu", shapes, executor=address) == sweep("Relu", shapes)
        there, here = (run_campaign(refuses_long_graphs, 3, executor=each) for each in (address, 1))
        assert there.findings and there.to_dict() == here.to_dict()
        assert_a_death_costs_one_case(address)


def test_an_address_without_a_scheduler_is_refused(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("npulab.support.workers._SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot reach a Dask scheduler"):
            results(abs, 1, f"tcp://127.0.0.1:{ours.getsockname()[1]}")
