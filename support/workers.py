"""Runs many independent cases: in local processes, on any executor, or on a Dask cluster."""

from __future__ import annotations

import faulthandler
import itertools
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import cloudpickle

from npulab.support.errors import InputError

# An executor, the address of a Dask scheduler, or a number of local processes.
ExecutorLike: TypeAlias = Executor | str | int | None

# What every worker unpickles before its work: whatever the user has registered in this process, by name.
SENT_ALONG: dict[str, Any] = {}

_MOST_PROCESSES_BY_DEFAULT = 8
_MOST_SUBMITTED = 1024
_SECONDS_TO_CONNECT = 10
# Unlike a multiprocessing child, it does not run the user's script again, so that needs no `__main__` guard.
_WORKER = "import sys; sys.path[:] = sys.argv[1:]; from npulab.support.workers import serve; serve()"


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a case that gave none."""

    reason: str
    has_died: bool = False


def run_cases(
    function: Callable[[Any], Any],
    cases: Mapping[int, Any],
    done: Callable[[int, Any], None],
    executor: ExecutorLike = None,
    timeout: float | None = None,
) -> None:
    """Call `done(key, function(case))` here as each case ends, in any order. `timeout` holds in local processes."""
    if not isinstance(executor, ExecutorLike) or (isinstance(executor, int) and executor < 1):
        raise InputError(f"expected an executor, a Dask address or a number of workers from 1 up, not {executor!r}")
    try:
        # By value, so that a lambda or a notebook's function travels, and every case gets it afresh.
        job = cloudpickle.dumps((SENT_ALONG, function))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"the work cannot be sent to another process: {error}") from None
    left = dict(cases)
    if isinstance(executor, Executor | str):
        with _opened(executor) as opened:
            _drain(opened, partial(_call, job), left, done)
        if left:
            warnings.warn(f"the executor lost {len(left):,} of {len(cases):,} cases; they run here", stacklevel=2)
    # A death breaks a whole pool, and a cluster may go away. Here a death takes only its own case.
    if left:
        count = executor if isinstance(executor, int) else min(os.cpu_count() or 1, _MOST_PROCESSES_BY_DEFAULT)
        with ThreadPoolExecutor(count) as threads, _Processes(timeout) as processes:
            _drain(threads, partial(processes.call, job), left, done)
        for key in left:
            done(key, Lost("no thread could be started for it"))


def _call(job: bytes, case: Any) -> Any:
    """What a case raises is its result, so that it is never taken for the executor's going away."""
    try:
        return pickle.loads(job)[1](case)
    except Exception as error:
        return _lost_to(error)


def _drain(
    executor: Executor, call: Callable[[Any], Any], left: dict[int, Any], done: Callable[[int, Any], None]
) -> None:
    """Takes from `left` all cases but those that the executor refused, cancelled or lost."""
    waiting = iter(list(left))
    running: dict[Future[Any], int] = {}
    # `concurrent.futures.wait` would never return for a future that a pool cancelled as it shut down.
    ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    try:
        while True:
            try:
                for key in itertools.islice(waiting, _MOST_SUBMITTED - len(running)):
                    running[future := executor.submit(call, left[key])] = key
                    future.add_done_callback(ended.put)
            except Exception:  # each kind of executor has its own way to say that it is gone
                waiting = iter(())
            if not running:
                return
            key = running.pop(future := ended.get())
            error = CancelledError() if future.cancelled() else future.exception()
            if isinstance(error, KeyboardInterrupt):
                raise error
            if error is None or not _has_gone_away(error):
                del left[key]
                done(key, future.result() if error is None else _lost_to(error))
    finally:
        for future in running:
            future.cancel()


def _has_gone_away(error: BaseException) -> bool:
    is_dasks = type(error).__module__.startswith("distributed.")
    return is_dasks or isinstance(error, BrokenExecutor | CancelledError | ConnectionError)


def _lost_to(error: BaseException) -> Lost:
    return Lost(f"{type(error).__name__}: {error}")


@contextmanager
def _opened(executor: Executor | str) -> Iterator[Executor]:
    if isinstance(executor, Executor):
        yield executor
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("a Dask address needs Dask: install npulab[dask]") from None
    try:
        client = Client(executor, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {executor!r}: {error}") from None
    with client:
        yield client.get_executor(pure=False)


class _Processes:
    """Fresh interpreters, never forks, which JAX does not survive. Each has one case at a time."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._started: list[subprocess.Popen[bytes]] = []
        self._lock, self._is_closed = threading.Lock(), False

    def __enter__(self) -> _Processes:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._started:
            process.kill()
        while not self._idle.empty():
            _reap(self._idle.get())

    def call(self, job: bytes, case: Any) -> Any:
        process, began = self._take(), time.monotonic()
        assert process.stdin and process.stdout
        try:
            pickle.dump((job, case, self.timeout), process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = _reap(process)
            if self.timeout and status == 1 and time.monotonic() - began >= self.timeout:
                return Lost(f"it did not end within {self.timeout:g} s")
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Lost(f"its worker died ({cause})", has_died=True)
        self._idle.put(process)
        return result

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(queue.Empty):
            return self._idle.get_nowait()
        with self._lock:
            if self._is_closed:
                raise BrokenExecutor
            # In a session of its own, Ctrl-C reaches only us.
            command, pipe = [sys.executable, "-c", _WORKER, *map(str, sys.path)], subprocess.PIPE
            self._started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True))
            return self._started[-1]


def _reap(process: subprocess.Popen[bytes]) -> int:
    with suppress(OSError), process:
        pass
    return process.wait()


def serve() -> None:
    """A local worker's whole life. It ends when its parent closes the pipe, or is gone."""
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies, open(os.devnull, "r+b") as nothing:
        # What a case prints must not get into the replies.
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        while requests.peek(1):
            job, case, timeout = pickle.load(requests)
            if timeout:
                faulthandler.dump_traceback_later(timeout, exit=True, file=nothing)  # stops a loop in C too
            try:
                reply = pickle.dumps(_call(job, case))
            except Exception as error:
                reply = pickle.dumps(_lost_to(error))
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            replies.write(reply)
            replies.flush()
