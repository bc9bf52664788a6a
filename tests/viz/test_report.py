from dataclasses import replace

import pytest
from pictures import ODD_NAMES, Page, oddly_named

import npulab
from npulab import viz
from npulab.support.text import printable


def report(outcome, folder, **more):
    viz.save_report(outcome, folder / "report.html", **more)
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    page.assert_self_contained()
    return page


def negated_twice(shape):
    b = npulab.GraphBuilder("twice")
    return b.build(y=b.op("Relu", b.op("Neg", b.op("Neg", b.input("x", "float32", shape)))))


def test_each_pass_has_its_verdict_and_its_changes(tmp_path):
    result = npulab.optimize(negated_twice((256,)), ["dead-code", "identities"])
    page = report(result, tmp_path, written=[ODD_NAMES[0]])
    original, busy = page.rows
    saved = result.original_estimate.latency_us - result.steps[1].estimate.latency_us
    assert (original[4], original[10]) == ("3", "6.0 KiB")  # each of three kernels reads and writes 1 KiB
    assert busy[:2] + busy[3:6] == ["identities", "equivalent", "0", "1", "&minus;2"] and busy[2] in ("proof", "both")
    assert (busy[7], busy[11]) == (f"&minus;{saved:.1f} us", "&minus;4.0 KiB")
    top, _, rest = page.text.partition("(original)")
    assert all(fact in top for fact in ("3 to 1", "80% interval", "proved1 of 1", f"wrote{ODD_NAMES[0]}"))
    assert "Unchanged by 1 pass: dead-code" in rest
    assert len(page.all("src")) == 4


def test_a_wrong_pass_is_shown_with_its_counterexample(tmp_path):
    def spoil(graph):
        return replace(graph, nodes=[replace(node, op="Abs") for node in graph.nodes])

    with pytest.raises(npulab.EquivalenceError) as caught:
        npulab.optimize(negated_twice(("n",)), ["identities", spoil])
    page = report(caught.value, tmp_path)
    assert page.rows[-1] == ["spoil", "different"]
    for expected in ("Stopped", "counterexample", "results first differ here", "The original has no estimate"):
        assert expected in page.text


def test_a_pass_that_raises(tmp_path):
    def crash(graph):
        raise ValueError(ODD_NAMES[0])

    with pytest.raises(npulab.PassError) as caught:
        npulab.optimize(negated_twice(("n",)), [crash])
    page = report(caught.value, tmp_path)
    assert page.rows[-1] == ["crash", "failed"] and ODD_NAMES[0] in page.text


def test_an_unchecked_run_claims_nothing_and_names_stay_text(tmp_path):
    name = "".join(ODD_NAMES)
    page = report(npulab.optimize(oddly_named(name), ["identities"], check=False), tmp_path)
    assert "Not checked" in page.text and "equivalent" not in page.text.lower()
    assert f"Passes on {printable(name)}" in page.text
