"""The judge of counterexamples must be able to say no."""

import numpy as np
import pytest
from replay import REJECTIONS, replays, sketch, state

SIGNATURE, FEEDS = "(float[n] x) => (float[?] y)", {"x": np.float32([-1, 2, 3])}


@pytest.mark.parametrize(
    "body, expected", [("y = Relu(x)", False), ("y = Abs(x)", True), ("y = Gather(x, $[7])", True)]
)
def test_only_another_result_or_a_rejection_confirms(body, expected):
    assert replays(sketch(SIGNATURE, "y = Relu(x)"), sketch(SIGNATURE, body), FEEDS) is expected


def test_a_model_that_does_not_load_confirms_nothing():
    with pytest.raises((*REJECTIONS, state.InvalidGraph)):
        replays(sketch(SIGNATURE, "y = Relu(x)"), sketch(SIGNATURE, "y = Missing(x)"), FEEDS)
