"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence

from npulab.ir import dims
from npulab.ir.core.definition import Floats, Strings, define
from npulab.ir.core.dtypes import FLOATS, INDICES
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.rules import common_dtype, require, require_choice, require_same

# Each op's functions for one direction, unless the node names others.
DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ACTIVATIONS = (
    *("relu", "tanh", "sigmoid", "affine", "leakyrelu", "thresholdedrelu"),
    *("scaledtanh", "hardsigmoid", "elu", "softsign", "softplus"),
)


def _recurrent(
    op: str,
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    states: Sequence[Value | None],
    activations: Strings | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> list[TensorType]:
    x, w, r, b, lengths = operands
    dtype = common_dtype(x, w, r, b, *states, among=FLOATS)
    require_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    ways = 2 if direction == "bidirectional" else 1
    needed = ways * len(DEFAULT_ACTIVATIONS[op])
    require(not activations or len(activations) >= needed, f"it needs {needed} activations")
    for name in activations or ():
        require_choice("an activation", name.lower(), _ACTIVATIONS)
    require_same(x, (None,) * 3)
    steps, batch, features = x.shape or (None,) * 3
    steps, batch = (batch, steps) if layout else (steps, batch)
    hidden = r.shape[-1] if hidden_size is None and r.shape else hidden_size
    rows = dims.product([_GATES[op], hidden])
    state = TensorType(dtype, (batch, ways, hidden) if layout else (ways, batch, hidden))
    require_same(w, (ways, rows, features))
    require_same(r, (ways, rows, hidden))
    require_same(b, (ways, dims.product([2, rows])))
    require_same(lengths, (batch,))
    require(lengths is None or lengths.dtype in INDICES, "sequence_lens must be int32 or int64")
    for initial in states:
        require_same(initial, state.shape)
    history = TensorType(dtype, (batch, steps, ways, hidden) if layout else (steps, ways, batch, hidden))
    return [history, *[state] * len(states)]


@define("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Strings | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[TensorType]:
    return _recurrent("RNN", (x, w, r, b, sequence_lens), [initial_h], activations, direction, hidden_size, layout)


@define("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Strings | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[TensorType]:
    return _recurrent("GRU", (x, w, r, b, sequence_lens), [initial_h], activations, direction, hidden_size, layout)


@define("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Strings | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[TensorType]:
    states = [initial_h, initial_c]
    results = _recurrent("LSTM", (x, w, r, b, sequence_lens), states, activations, direction, hidden_size, layout)
    common_dtype(x, p)
    if r.shape:
        require_same(p, (r.shape[0], dims.product([3, r.shape[2]])))
    return results
