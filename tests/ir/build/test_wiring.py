import numpy as np
import pytest

import npulab
from npulab import GraphBuilder, GraphError


def chain(*ops):
    b = GraphBuilder("chain")
    nodes = [b.add_node("data", "Data", 0, 1, "NCHW", "float32", (1, 2, 3, 3))]
    nodes += [b.add_node(f"n{i}", op, 1, 1, "NCHW", "float32", (1, 2, 3, 3)) for i, op in enumerate(ops)]
    nodes.append(b.add_node("out", "NetOutput", 1, 0, "NCHW", "float32", (1, 2, 3, 3)))
    for source, target in zip(nodes, nodes[1:], strict=False):  # noqa: RUF007
        b.add_data_edge(source, 0, target, 0)
    return b, nodes


def test_boundary_nodes_become_inputs_constants_and_outputs():
    b = GraphBuilder("g")
    b.add_node("out", "NetOutput", 1, 0, shape=(2,))
    b.add_node("sub", "Sub", ["a", "b"], ["y"], shape=(2,))
    b.add_node("c", "Const", shape=(2,), value=[1, 2])
    b.add_node("x", "Data", shape=(2,))
    b.add_data_edge("c", 0, "sub", "b")
    b.add_data_edge("x", 0, "sub", "a")
    b.add_data_edge("sub", "y", "out", 0)
    graph = b.build()
    assert [node.op for node in graph.nodes] == ["Sub"]
    assert npulab.run(graph, {"x": [10, 10]})["sub"].tolist() == [9, 8]


def test_data_nodes_are_ordered_by_their_index():
    b = GraphBuilder()
    b.add_node("second", "Data", index=1)
    b.add_node("first", "Data", index=0)
    assert [value.name for value in b.build().inputs] == ["first", "second"]


def test_each_port_has_its_own_descriptor_with_an_equal_origin():
    node = GraphBuilder().add_node("add", "Add", 2, 1, "NHWC", "float16", (1, -1, 4, 4))
    node.inputs[1].dtype = "int32"
    assert [port.type.dtype for port in node.inputs + node.outputs] == ["float16", "int32", "float16"]
    described = node.inputs[1].type
    assert (described.origin_dtype, described.origin_format, described.origin_shape) == (
        "int32",
        "NHWC",
        (1, None, 4, 4),
    )
    node.inputs[1].origin_dtype = "int64"
    assert (node.inputs[1].type.dtype, node.inputs[1].type.origin_dtype) == ("int32", "int64")


def test_undeclared_shapes_are_inferred():
    b = GraphBuilder()
    x, relu = b.add_node("x", "Data", shape=(2, "n")), b.add_node("relu", "Relu", 1, 1)
    b.add_data_edge(x, 0, relu, 0)
    assert b.build(b.output_of(relu)).outputs[0].shape == (2, "n")


def test_an_unlinked_input_is_an_absent_optional_one():
    b = GraphBuilder()
    x, clip = b.input("x", "float32", ()), b.add_node("clip", "Clip", 3, 1, shape=())
    b.add_data_edge(x, 0, clip, 0)
    b.add_data_edge(b.constant(1, "float32"), 0, clip, 2)
    graph = b.build(y=b.op("Neg", b.output_of(clip)))
    assert graph.nodes[0].inputs[1] is None
    assert [npulab.run(graph, {"x": x})["y"] for x in (-5, 5)] == [5, -1]


@pytest.mark.parametrize("by_index", [False, True])
def test_a_control_edge_orders_nodes_and_survives_passes(by_index):
    b, (data, identity, _) = chain("Identity")
    side = b.add_node("side", "Neg", 1, 1, "NCHW", "float32", (1, 2, 3, 3))
    b.add_data_edge(data, 0, side, 0)
    b.add_data_edge(side, -1, identity, -1) if by_index else b.add_control_edge(side, identity)
    for graph in (b.build(), npulab.optimize(b.build()).graph):
        assert [(node.name, node.after) for node in graph.nodes] == [("side", ()), ("n0", ("side",))]


def test_passes_work_round_an_opaque_node_and_only_running_fails():
    graph = chain("Neg", "Neg", "Mystery", "Identity", "Relu")[0].build()
    result = npulab.optimize(graph, strict=True)
    assert [node.op for node in result.graph.nodes] == ["Mystery", "Relu"]
    with pytest.raises(npulab.UnsupportedError, match="Mystery"):
        npulab.run(graph, {"data": np.zeros((1, 2, 3, 3), np.float32)})


def cycle(b, nodes):
    b.add_control_edge(nodes[2], nodes[1])


def second_producer(b, nodes):
    b.add_data_edge(nodes[0], 0, nodes[2], 0)


def bad_output(b, nodes):
    b.add_data_edge(nodes[1], 3, nodes[2], 0)


def half_a_control_edge(b, nodes):
    b.add_data_edge(nodes[1], 0, nodes[2], -1)


def other_dtype(b, nodes):
    nodes[2].inputs[0].dtype = "float16"


def other_format(b, nodes):
    nodes[2].inputs[0].format = "NHWC"


def wrong_result(b, nodes):
    nodes[2].outputs[0].shape = nodes[3].inputs[0].shape = (7,)


def missing_operand(b, nodes):
    b.add_node("lonely", "Add", 2, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cycle, "cycle: .*'n[01]' -> 'n[01]'"),
        (second_producer, "'n1'.*second producer"),
        (bad_output, "'n0'.*output 3"),
        (half_a_control_edge, "'n1'.*input -1"),
        (other_dtype, "'n1'.*disagree.*float16.*float32"),
        (other_format, "'n1'.*disagree.*NHWC"),
        (wrong_result, r"'n1'.*declared float32\[7\]"),
        (missing_operand, "'lonely'.*missing"),
    ],
)
def test_a_broken_graph_builds_unverified_and_the_verifier_names_the_node(damage, message):
    b, nodes = chain("Relu", "Neg")
    damage(b, nodes)
    broken = b.build(verify=False)
    for refuse in (lambda: npulab.verify(broken), b.build):
        with pytest.raises(GraphError, match=message):
            refuse()
