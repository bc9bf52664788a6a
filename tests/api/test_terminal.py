import sys

import pytest

import npulab
from npulab.cli.terminal import for_stream

LONG_NAME = "/encoder/layer.0/attention/self/query/MatMul_output_0"


@pytest.fixture
def terminal(command, monkeypatch):
    """Runs `npulab` as if both streams led to 80 columns, without the spinner."""

    def call(*arguments):
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setenv("TERM", "dumb")
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)
        _, out, err = command(*arguments)
        assert max(map(len, (out + err).splitlines())) <= 80
        return out + err

    return call


class Screen:
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("line", "broken"),
    [
        ("the weights of the model take some 106.5 KiB", "the weights of the model take some\n  106.5 KiB"),
        ("give its shape, for instance --shape x=8x64", "give its shape, for instance\n  --shape x=8x64"),
        ("  shows in  the one element y[1, 2, 3, 400]", "  shows in  the one element\n            y[1, 2, 3, 400]"),
        (
            "gelu  yes  it fuses what the pass fold-constants left",
            "gelu  yes  it fuses what the pass\n           fold-constants left",
        ),
        ("a/rather/long/name  Add  rounding there is bad", "a/rather/long/name  Add\n    rounding there is bad"),
    ],
)
def test_a_line_breaks_between_words_and_goes_on_under_its_column(monkeypatch, line, broken):
    monkeypatch.setenv("COLUMNS", "42")
    assert for_stream(line, Screen()) == broken
    assert for_stream(line, None) == line


def test_errors_and_the_list_of_passes_fit(terminal):
    assert "common-operation-eliminate" in terminal("opt", "demo:mlp", "-p", "nope")
    assert "common-operation-eliminate" in terminal("opt", "--list-passes")


def test_run_takes_two_lines_for_a_long_name_but_one_in_a_pipe(terminal, command):
    b = npulab.GraphBuilder()
    npulab.save(b.build(**{LONG_NAME: b.op("Neg", b.input("x", "float32", (2, 8)))}), "m.npug")
    assert command("run", "m.npug")[1].splitlines()[1].startswith(f"{LONG_NAME}  float32[2, 8]  ")
    assert terminal("run", "m.npug").startswith(f"{LONG_NAME}: float32[2, 8]\n  -")


@pytest.mark.parametrize("name", ["opt", "check", "diff", "cost", "run", "show", "fuzz", "calibrate"])
def test_help_fits_and_names_its_values(terminal, name):
    options = terminal(name, "--help").partition("Options:")[2]
    assert options and "<" not in options
