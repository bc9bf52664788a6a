import json
from pathlib import Path

import onnx.parser
import pytest
from replay import replays

import npulab

FOLDERS = sorted(path.parent for path in (Path(__file__).parent.parent / "pairs").glob("*/case.json"))


@pytest.mark.filterwarnings("ignore:.*less accurate")
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_each_pair_gets_its_verdict(folder):
    case = json.loads((folder / "case.json").read_text())
    models = [onnx.parser.parse_model((folder / f"{side}.onnxtxt").read_text()) for side in ("before", "after")]
    verdict = npulab.check(*map(npulab.load, models), special_values=case["needs"] == "special-values")
    assert verdict.status == case["expect"], verdict
    assert verdict.status == "equivalent" or replays(*models, verdict.counterexample)
