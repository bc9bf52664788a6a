from dataclasses import replace

import pytest

import npulab
from npulab.equiv.verdict import Coverage, Verdict
from npulab.support.text import fits

PROVED, TESTED = Verdict("equivalent", "", proved=True), Verdict("equivalent", "", coverage=Coverage(regions=4))
PARTLY = replace(TESTED, coverage=Coverage(regions=6, proved_regions=1))


@pytest.fixture(scope="module")
def unchecked():
    return npulab.optimize(npulab.load("demo:mlp"), ["identities", "norms"], check=False, shapes={"x": (4, 64)})


def with_verdicts(result, *verdicts, **fields):
    steps = tuple(replace(step, verdict=verdict, **fields) for step, verdict in zip(result.steps, verdicts))
    return replace(result, steps=steps, verdict=TESTED)


@pytest.mark.parametrize(
    ("verdicts", "by", "total"),
    [
        ((PROVED, PROVED), ["proof", "proof"], "2 of 2 passes"),
        ((PROVED, TESTED), ["proof", "test"], "1 of 2 passes; the rest were tested"),
        ((TESTED, PARTLY), ["test", "both"], "1 of 10 changed regions; the rest were tested"),
        ((TESTED, TESTED), ["test", "test"], "nothing; every change was tested"),
    ],
)
def test_a_row_says_what_its_verdict_rests_on(unchecked, verdicts, by, total):
    lines = str(with_verdicts(unchecked, *verdicts)).splitlines()
    assert [line.split()[3] for line in lines[2:4]] == by and f"  proved    {total}" in lines


def test_empty_columns_are_left_out(unchecked):
    assert str(unchecked).split()[:6] == ["pass", "nodes", "verdict", "est.", "us", "memory"]
    unpriced = npulab.optimize(unchecked.original, ["identities"], check=False)
    assert str(unpriced).splitlines()[0].split() == ["pass", "nodes", "verdict"]


def test_a_long_name_takes_the_place_of_the_memory_column(unchecked):
    name = "expand-dims-for-all-reduce-and-more"
    table = str(with_verdicts(unchecked, TESTED, TESTED, name=name)).partition("\n\n")[0]
    assert fits(table) and name in table and "memory" not in table
