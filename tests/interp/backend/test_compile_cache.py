import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import npulab
from npulab.interp import running
from npulab.interp.backend import disk_cache, flat, xla
from npulab.interp.backend.flat import LARGE
from npulab.interp.backend.implementation import IMPLEMENTATIONS, Implementation
from npulab.interp.backend.pieces import _row_sums


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPULAB_CACHE", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    xla.executable.cache_clear()


def afresh(function, static=None):
    """As in a new process."""
    xla.executable.cache_clear()
    with running():
        return xla.on_xla(function, static, np.ones((2, 3)))[0].tolist()


def tanh_of_zeros():
    xla.executable.cache_clear()
    flat._for_any_shape.cache_clear()
    builder = npulab.GraphBuilder()
    graph = builder.build(y=builder.op("Tanh", builder.input("x", "float32", (LARGE,))))
    return npulab.run(graph, {"x": np.zeros(LARGE, "float32")})["y"][0]


def test_our_own_kernels_come_back_without_a_trace(cache, monkeypatch):
    assert tanh_of_zeros() == 0
    monkeypatch.setattr(jax, "jit", None)
    assert tanh_of_zeros() == 0


def test_calls_that_make_one_program_share_it(cache):
    assert afresh(_row_sums, 1) == afresh(_row_sums, 2) == [3, 3]
    assert len(list(cache.iterdir())) == 3


def test_damage_that_leaves_an_entry_loadable_is_found(cache):
    afresh(_row_sums)
    for entry in (entries := list(cache.iterdir())):
        assert b"reduce" in entry.read_bytes()
        entry.write_bytes(entry.read_bytes().replace(b"reduce", b"broken"))
    assert afresh(_row_sums) == [3, 3]
    assert not any(b"broken" in entry.read_bytes() for entry in entries)


def test_a_closure_is_known_by_what_it_holds(cache):
    def scaled(factors):
        return lambda _, x: (x.sum() * factors,)

    for last in (2, 3):
        assert afresh(scaled(np.r_[np.ones(5000), last]))[-1] == 6 * last


def test_a_notebook_cell_that_is_edited_and_run_again(cache):
    for factor in (2, 3):
        cell = {"__name__": "__main__"}
        exec(f"def helper(x): return x * {factor}\ndef mine(_, x): return (helper(x.sum()),)", cell)
        assert afresh(cell["mine"]) == 6 * factor


@pytest.mark.parametrize("wrap", [lambda function: function, partial, jax.named_call])
def test_a_users_kernel_in_place_of_ours(cache, monkeypatch, wrap):
    assert tanh_of_zeros() == 0
    for shift in (1, 2):
        mine = wrap(lambda call, x, shift=shift: x + shift)
        monkeypatch.setitem(IMPLEMENTATIONS.by_op, "Tanh", Implementation(mine, "flat", None, None))
        assert tanh_of_zeros() == shift


def process(code, **settings):
    done = subprocess.run([sys.executable, "-Bc", code], env=os.environ | settings, check=True, capture_output=True)
    return done.stdout.decode().strip()


_TANH = f"""
import numpy as np, npulab
b = npulab.GraphBuilder()
graph = b.build(y=b.op("Tanh", b.input("x", "float32", ({LARGE},))))
print(npulab.run(graph, dict(x=np.zeros({LARGE}, "float32")))["y"][0])
"""


def test_editing_an_ops_kernel_file_misses_the_cache(cache, tmp_path):
    copy = shutil.copytree(Path(npulab.__file__).parent, tmp_path / "copy/npulab")
    assert process(_TANH, PYTHONPATH=str(copy.parent)) == "0.0"
    (source,) = (file for file in (copy / "interp/ops").glob("*.py") if '"Tanh"' in file.read_text())
    source.write_text(source.read_text() + '\nimplements("Tanh", runs="flat")(lambda call, x: x + 1)\n')
    assert process(_TANH, PYTHONPATH=str(copy.parent)) == "1.0"


def test_a_result_too_large_for_the_machine_raises_and_does_not_abort(cache):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        afresh(lambda _, x: (jax.numpy.broadcast_to(x.sum(), (2**50,)),))


def test_a_program_from_the_cache_of_jax_does_not_spoil_ours(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    process(_TANH, NPULAB_CACHE=str(tmp_path / "first"), **settings)
    assert list((tmp_path / "jax").iterdir())
    process(_TANH, NPULAB_CACHE=str(tmp_path / "second"), **settings)
    assert process(_TANH, NPULAB_CACHE=str(tmp_path / "second")) == "0.0"


@pytest.mark.parametrize(("name", "mode"), [(".", 0o777), (".", 0o1777), (".", 0o770), ("..", 0o777)])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(cache, name, mode):
    disk_cache.write("old", b"code")
    assert disk_cache.read("old") == b"code"
    (cache / name).chmod(mode)
    disk_cache._opened.cache_clear()
    with pytest.warns(UserWarning, match="without the compile cache"):
        assert disk_cache.read("old") is None
    assert afresh(_row_sums) == [3, 3]
    assert len(list(cache.iterdir())) == 1


def test_an_entry_that_others_can_write_is_made_again(cache):
    disk_cache.write("key", b"code")
    next(cache.iterdir()).chmod(0o666)
    assert disk_cache.read("key") is None
    disk_cache.write("key", b"again")
    assert disk_cache.read("key") == b"again"
