"""Runs RNN, GRU and LSTM: one scan over the steps, with a cell for each op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.implementation import Call, Function, Tensor, implements
from npulab.interp.ops.activation import ACTIVATIONS
from npulab.interp.ops.indexing import require_lengths, reversed_within
from npulab.ir.ops.recurrent import DEFAULT_ACTIVATIONS

# Each function, and the defaults of the alpha and beta that it takes.
_FUNCTIONS: dict[str, tuple[Function, tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (ACTIVATIONS["Elu"], (1.0,)),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], (0.2, 0.5)),
    "leakyrelu": (ACTIVATIONS["LeakyRelu"], (0.01,)),
    "relu": (jax.nn.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (jax.nn.sigmoid, ()),
    "softplus": (jax.nn.softplus, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "tanh": (jnp.tanh, ()),
    "thresholdedrelu": (ACTIVATIONS["ThresholdedRelu"], (1.0,)),
}


class Cell(NamedTuple):
    """One direction's recurrent weights and functions."""

    call: Call
    weights: Tensor
    bias: Tensor
    peepholes: Tensor
    functions: Sequence[Function]

    def activate(self, which: int, x: Tensor) -> Tensor:
        bound = self.call["clip"]
        return self.functions[which](x if bound is None else jnp.clip(x, -bound, bound))

    def recur(self, h: Tensor) -> Tensor:
        return h @ self.weights.T + self.bias


def _rnn(cell: Cell, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    return (cell.activate(0, x + cell.recur(h)),)


def _gru(cell: Cell, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    new, old = jnp.split(x, 3, -1), jnp.split(cell.recur(h), 3, -1)
    update, reset = cell.activate(0, new[0] + old[0]), cell.activate(0, new[1] + old[1])
    kept = reset * old[2] if cell.call["linear_before_reset"] else jnp.split(cell.recur(reset * h), 3, -1)[2]
    return ((1 - update) * cell.activate(1, new[2] + kept) + update * h,)


def _lstm(cell: Cell, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    admit, emit, forget, candidate = jnp.split(x + cell.recur(h), 4, -1)
    peep_admit, peep_emit, peep_forget = jnp.split(cell.peepholes, 3)
    admit = cell.activate(0, admit + peep_admit * c)
    forget = 1 - admit if cell.call["input_forget"] else cell.activate(0, forget + peep_forget * c)
    c = forget * c + admit * cell.activate(1, candidate)
    return cell.activate(0, emit + peep_emit * c) * cell.functions[2](c), c


_CELLS: dict[str, Callable[..., tuple[Tensor, ...]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


def _activations(call: Call) -> list[Function]:
    """The functions of all directions. The alphas and betas go, in order, to those that take one."""
    given = iter(call["activation_alpha"] or ()), iter(call["activation_beta"] or ())
    functions: list[Function] = []
    for name in call["activations"] or DEFAULT_ACTIVATIONS[call.op] * 2:
        function, defaults = _FUNCTIONS[name.lower()]
        functions.append(partial(function, **dict(zip(("alpha", "beta"), map(next, given, defaults)))))
    return functions


def _scanned(cell: Cell, inputs: Tensor, lengths: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, ...]:
    def advance(old: Sequence[Tensor], item: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
        new, live = _CELLS[cell.call.op](cell, item[1], *old), (item[0] < lengths)[:, None]
        return [jnp.where(live, *pair) for pair in zip(new, old)], jnp.where(live, new[0], 0)

    last, history = lax.scan(advance, list(states), (jnp.arange(len(inputs)), inputs))
    # onnxruntime gives zeros, not the initial state, for a sequence of no steps.
    return history, *(jnp.where(lengths[:, None] > 0, state, 0) for state in last)


def _guard(call: Call, x: Tensor, *operands: Tensor) -> None:
    if len(operands) > 3 and operands[3] is not None:
        require_lengths(operands[3], x.shape[1 if call["layout"] else 0])


@implements(*_CELLS, guard=_guard)
def recurrent(call: Call, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor) -> Tensor:
    b, lengths, h, c, p = (*optional, *[None] * 5)[:5]
    if call["layout"]:
        x, h, c = (None if each is None else each.swapaxes(0, 1) for each in (x, h, c))
    (steps, batch, _), (ways, rows, hidden) = x.shape, r.shape
    b = jnp.zeros((ways, 2 * rows), x.dtype) if b is None else b
    p = jnp.zeros((ways, 3 * hidden), x.dtype) if p is None else p
    lengths = np.full(batch, steps) if lengths is None else lengths
    given = [h, c] if call.op == "LSTM" else [h]
    states = [jnp.zeros((ways, batch, hidden), x.dtype) if each is None else each for each in given]
    functions, results = _activations(call), []
    for way in range(ways):
        backward = way == 1 or call["direction"] == "reverse"
        cell = Cell(call, r[way], b[way, rows:], p[way], functions[way * len(DEFAULT_ACTIVATIONS[call.op]) :])
        inputs = (reversed_within(x, lengths) if backward else x) @ w[way].T + b[way, :rows]
        history, *last = _scanned(cell, inputs, lengths, [state[way] for state in states])
        results.append((reversed_within(history, lengths) if backward else history, *last))
    history, *last = (jnp.stack(each, -3) for each in zip(*results))
    return [jnp.moveaxis(each, -2, 0) if call["layout"] else each for each in (history, *last)]
