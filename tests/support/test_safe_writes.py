import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from npulab import InputError
from npulab.support.files import replacing_together, write_text

# Stops itself in the write, or just after the first rename.
_STOPPED = """
import os, signal, sys
from npulab.support.files import replacing_together

number, moment, rename = int(sys.argv[1]), sys.argv[2], os.replace
signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
if moment == "rename":
    os.replace = lambda *paths: (rename(*paths), signal.raise_signal(number))
with replacing_together("model", "data") as scratches:
    for scratch in scratches:
        scratch.write_text("new")
        if moment == "write":
            signal.raise_signal(number)
"""


@pytest.fixture(autouse=True)
def old_pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "data"):
        Path(name).write_text("old")


def contents():
    return {path.name: path.read_text() for path in Path().iterdir()}


def write_pair():
    with replacing_together("model", "data") as scratches:
        for scratch in scratches:
            scratch.write_text("new")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(("moment", "left"), [("write", "old"), ("rename", "new")])
def test_a_stop_leaves_a_whole_pair_and_still_ends_the_process(number, moment, left):
    done = subprocess.run([sys.executable, "-c", _STOPPED, str(int(number)), moment], capture_output=True)
    assert (done.returncode, contents()) == (-number, {"model": left, "data": left})


@pytest.mark.parametrize("has_links", [True, False])
def test_a_rename_that_fails_takes_the_other_back(monkeypatch, has_links):
    rename = os.replace

    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "replace", lambda old, new: (refuse if new.name == "model" else rename)(old, new))
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(InputError, match="not permitted"):
        write_pair()
    assert contents() == {"model": "old", "data": "old"}


def test_the_mode_is_kept_and_new_weights_are_as_private_as_their_model():
    os.chmod("model", 0o640)
    os.remove("data")
    handler = signal.getsignal(signal.SIGTERM)
    write_pair()
    assert [stat.S_IMODE(os.stat(name).st_mode) for name in ("model", "data")] == [0o640, 0o640]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_read_only_file_stays():
    os.chmod("data", 0o444)
    with pytest.raises(InputError, match="data: it is read-only"):
        write_pair()
    assert contents() == {"model": "old", "data": "old"}


def test_a_link_stays_a_link():
    os.symlink("model", "link")
    write_text("link", "new")
    assert os.path.islink("link") and contents()["model"] == "new"


def test_a_fifo_is_written_to():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text("pipe", "new")
        assert reader.read() == "new" and Path("pipe").is_fifo()


def test_standard_output_keeps_its_order_in_a_file():
    code = "from npulab.support.files import *; print(1); write_text('/dev/stdout', '2'); print(3)"
    with open("model", "w") as output:
        subprocess.run([sys.executable, "-c", code], stdout=output, check=True)
    assert contents()["model"] == "1\n23\n"
