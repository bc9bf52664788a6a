import sys

import pytest

from npulab.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `npulab` in an empty folder, and gives its exit status, its output and its error output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["npulab", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code, *capsys.readouterr())

    return call
