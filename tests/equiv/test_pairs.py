import json
from pathlib import Path

import onnx.parser
import pytest
from replay import replays

import npulab

FOLDERS = sorted(path.parent for path in (Path(__file__).parent.parent / "pairs").glob("*/case.json"))


def in_a_larger_model(model):
    """The same function, with two nodes before each float input and after each such output, and forty beside it."""
    graph, node, first, last = model.graph, onnx.helper.make_node, [], []
    for value in graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            name, value.name = value.name, f"outer_{value.name}"
            first += [node("Neg", [value.name], [f"minus_{name}"]), node("Neg", [f"minus_{name}"], [name])]
    for value in graph.output:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            name, value.name = value.name, f"outer_{value.name}"
            last += [node("Neg", [name], [f"minus_{name}"]), node("Neg", [f"minus_{name}"], [value.name])]
    beside = [node("Sin", [f"side{number}"], [f"side{number + 1}"]) for number in range(40)]
    graph.input.append(onnx.helper.make_tensor_value_info("side0", onnx.TensorProto.FLOAT, [4]))
    graph.output.append(onnx.helper.make_tensor_value_info("side40", onnx.TensorProto.FLOAT, [4]))
    nodes = [*first, *graph.node, *last, *beside]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


@pytest.mark.filterwarnings("ignore:.*less accurate")
@pytest.mark.parametrize(
    ("folder", "is_embedded"),
    [
        *(pytest.param(folder, False, id=folder.name) for folder in FOLDERS),
        *(pytest.param(folder, True, id=f"{folder.name}-embedded") for folder in FOLDERS[::3]),
    ],
)
def test_each_pair_gets_its_verdict(folder, is_embedded):
    case = json.loads((folder / "case.json").read_text())
    models = [onnx.parser.parse_model((folder / f"{side}.onnxtxt").read_text()) for side in ("before", "after")]
    models = list(map(in_a_larger_model, models)) if is_embedded else models
    verdict = npulab.check(*map(npulab.load, models), special_values=case["needs"] == "special-values")
    assert verdict.status == case["expect"], verdict
    assert verdict.status == "equivalent" or replays(*models, verdict.counterexample)
