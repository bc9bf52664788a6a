import subprocess
import sys

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from pictures import ODD_NAMES, Page, oddly_named, panels, stack, texts

import npulab
from npulab import viz
from npulab.support.text import printable
from npulab.viz.boxes import panel
from npulab.viz.folding import Layers


def test_a_notebook_shows_every_node_with_its_shape():
    graph = npulab.load("demo:cnn")
    bundle, _ = DisplayFormatter().format(graph)
    (boxes,) = panels(bundle["image/svg+xml"])
    assert [(box[0].split()[0], box[-1]) for box in boxes[1:-1]] == [(n.op, str(n.output.type)) for n in graph.nodes]
    assert boxes[0] == ["image input", "float32[batch, 3, 32, 32]"] and boxes[-1] == ["logits output"]


def test_drawing_and_costing_start_neither_jax_nor_matplotlib():
    script = (
        "import sys, npulab; g = npulab.load('demo:mlp'); g._repr_svg_(); npulab.viz.draw_change(g, g).html;"
        "npulab.estimate(g, shapes={'x': (1, 64)}); assert not {'jax', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_edges_are_those_of_the_graph():
    b = npulab.GraphBuilder("diamond")
    x = b.input("x", "float32", (2,))
    left, right = b.op("Abs", x), b.op("Neg", x, after=["abs"])
    graph = b.build(y=b.op("Add", left, right))
    drawn = panel(graph, Layers(graph).fold(range(3), 9), "", lambda _, box: box)
    edges = {(drawn.boxes[a].title, drawn.boxes[b].title): waits for (a, b), waits in drawn.edges.items()}
    data = [("x", "Abs"), ("x", "Neg"), ("Abs", "Add"), ("Neg", "Add"), ("Add", "y")]
    assert edges == dict.fromkeys(data, False) | {("Abs", "Neg"): True}
    assert 'stroke-dasharray="3 3"' in viz.draw(graph).svg


def test_a_large_graph_folds_by_layer():
    (boxes,) = panels(viz.draw(stack(40)).svg)
    assert [box[0] for box in boxes[2:-1]] == [f"model/layers.{n} nodes {8 * n}:{8 * n + 8}" for n in range(40)]
    assert all(box[1].startswith("8 nodes: 2 MatMul") and box[2] == "float32[4, 16]" for box in boxes[2:-1])


@pytest.mark.parametrize("named", [True, False])
def test_thousands_of_nodes_give_a_small_picture_that_leaves_none_out(named):
    graph = stack(400, named)
    for limit in (1, 7, 64):
        groups = Layers(graph).fold(range(3200), limit)
        assert len(groups) <= limit and [at for group in groups for at in group.members] == list(range(3200))
    assert len(viz.draw(graph).svg) < 60_000


def test_layers_are_found_from_weights_where_nodes_have_plain_names():
    b = npulab.GraphBuilder("dynamo")
    x = b.input("x", "float32", (4,))
    for layer in range(4):
        x = b.op("Neg", b.op("Mul", x, b.constant(np.ones(4, np.float32), name=f"blocks.{layer}.weight")))
    groups = Layers(b.build(x)).fold(range(8), 5)
    assert [(group.layer, group.span) for group in groups] == [
        (f"blocks.{n}", f"{2 * n}:{2 * n + 2}") for n in range(4)
    ]


@pytest.mark.parametrize("layer", ["layers.1/mlp", "layers.1.mlp", "/model/layers.1/mlp/", "layers/1/mlp", "12:16"])
def test_a_layer_opens_with_what_enters_and_leaves_it(layer):
    (boxes,) = panels(viz.draw(stack(12), layer).svg)
    assert [box[0].split()[0] for box in boxes[3:-1]] == ["MatMul", "Relu", "Mul", "Add"]
    assert [box[0].split(" ", 1)[1] for box in (*boxes[:3], boxes[-1])] == [
        "from Add",
        "input",
        "from Add",
        "to MatMul",
    ]


def test_a_page_opens_each_folded_layer(tmp_path):
    viz.draw(stack(12)).save(tmp_path / "my é.HTML")
    page = Page((tmp_path / "my é.HTML").read_text(encoding="utf-8"))
    page.assert_self_contained()
    assert len(page.all("href")) == len(page.all("id")) >= 12
    assert all(f"# {node.name}" in page.text or node.name in page.text for node in stack(12).nodes)


def test_the_body_of_a_kernel_opens():
    k = npulab.KernelBuilder("rows", rows=4, cols=7)
    k.output(k.store(k.reduce("Sum", k.load(k.data("x", "float32", (4, 7))), "cols")), name="y")
    graph = k.build()
    (boxes,) = panels(viz.draw(graph, graph.nodes[0].name).svg)
    assert {box[0].split()[0]: box[-1] for box in boxes}["kernel.Sum"] == "float32[4, 1]"
    assert "kernel.Sum" in viz.draw(graph).html


def test_a_graph_without_nodes():
    b = npulab.GraphBuilder("bare")
    x = b.input("x", "float32", None)
    assert len(panels(viz.draw(npulab.Graph("bare", (x,), (), (x,))).svg)[0]) == 2
    assert panels(viz.draw(npulab.Graph("nothing", (), (), ())).svg) == [[]]


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_names_stay_text(name, tmp_path):
    picture = viz.draw(oddly_named(name))
    assert f"{printable(name)}: 3 nodes" in texts(picture.svg)
    picture.save(tmp_path / "odd.html")
    page = Page((tmp_path / "odd.html").read_text(encoding="utf-8"))
    page.assert_self_contained()
    assert printable(name) in page.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: viz.draw("model.onnx"), "takes a Graph"),
        (lambda: viz.draw(stack(8), "layers.80"), "no layer 'layers.80'; give one such as 'model/layers"),
        (lambda: viz.draw(stack(1), "50:60"), "none of the graph's 8 nodes"),
        (lambda: viz.draw(stack(1), limit=0), "at least 1"),
        (lambda: viz.draw(stack(1)).save("graph.png"), "must end in .svg or .html"),
        (lambda: viz.draw(stack(1)).save("no/such/graph.svg"), "cannot write"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(npulab.InputError, match=message):
        call()
