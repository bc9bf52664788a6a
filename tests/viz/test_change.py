from dataclasses import replace

import numpy as np
import pytest
from pictures import panels, stack, texts

import npulab
from npulab import viz
from npulab.equiv.verdict import Location


def marked(picture):
    return [[" ".join(box[0].split()[:2]) for box in side if box[0][0] in "+-~"] for side in panels(picture.svg)]


def chain(*ops, prefix="", weight=None):
    b = npulab.GraphBuilder("chain")
    x = b.input("x", "float32", (20,))
    for op in ops:
        x = b.op(op, x, *([weight] if op == "Mul" else []), name=prefix + op)
    return b.build(x)


def test_removed_added_and_rewired_nodes_are_marked():
    picture = viz.draw_change(chain("Abs", "Neg", "Exp", "Sin"), chain("Abs", "Relu", "Exp", "Sin"))
    assert marked(picture) == [["- Neg", "~ Exp"], ["+ Relu", "~ Exp"]]


def test_new_names_are_no_change_but_the_last_element_of_a_weight_is():
    weight = np.arange(20, dtype=np.float32)
    graph = chain("Abs", "Mul", "Exp", weight=weight)
    assert "No node changed." in texts(
        viz.draw_change(graph, chain("Abs", "Mul", "Exp", prefix="new/", weight=weight)).svg
    )
    other = chain("Abs", "Mul", "Exp", weight=np.minimum(weight, 18))
    assert marked(viz.draw_change(graph, other)) == [["~ Mul"], ["~ Mul"]]


def test_a_failed_pass_shows_where_results_part():
    def swap(graph):
        return replace(graph, nodes=[replace(n, op="Abs") if n.op == "Neg" else n for n in graph.nodes])

    with pytest.raises(npulab.EquivalenceError) as caught:
        npulab.optimize(chain("Relu", "Neg", "Floor"), [swap])
    before, after = panels(viz.draw_change(caught.value).svg)
    assert [box[0] for box in (*before, *after) if box[-1] == "results first differ here"] == ["~ Abs Neg"]


def test_a_large_change_is_cut_to_the_place_of_the_fault():
    graph, fault = stack(100), "/model/layers.70/mlp/Relu"
    after = replace(graph, nodes=[replace(n, op="Abs") if n.op == "Relu" else n for n in graph.nodes])
    picture = viz.draw_change(
        graph, after, npulab.Verdict("different", "it differs", location=Location(fault)), limit=4
    )
    assert marked(picture) == [["~ Relu"] * 4, ["~ Abs"] * 4]
    assert [box[0].endswith("layers.70/mlp/Relu") for box in panels(picture.svg)[1] if "differ here" in box[-1]] == [
        True
    ]
    assert "Unchanged nodes are left out, and so are 392 marked ones." in texts(picture.svg)


def test_a_step_and_a_result_draw():
    result = npulab.optimize(chain("Identity", "Abs"), ["identities"], check=False)
    for subject in (result, result.steps[0]):
        assert marked(viz.draw_change(subject)) == [["- Identity", "~ Abs"], ["~ Abs"]]
    with pytest.raises(npulab.InputError, match="takes two graphs"):
        viz.draw_change(result.graph)
