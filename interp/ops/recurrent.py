"""Runs RNN, GRU and LSTM: one scan over the steps, with a cell for each op."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.implementation import Call, Function, Tensor, as_computed, implements, namespace
from npulab.interp.backend.windows import padded
from npulab.interp.backend.xla import on_xla
from npulab.interp.ops.activation import ACTIVATIONS
from npulab.interp.ops.indexing import require_lengths, reversed_within
from npulab.ir import Array
from npulab.ir.ops.recurrent import DEFAULT_ACTIVATIONS

_BLOCK_STEPS, _BLOCK_BATCH = 16, 4
# In weights read: what a call costs at least, and from where on a program for the very shape pays.
_A_CALL, _MOST_BLOCKED = 2**13, 2**20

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


def _scanned(static: tuple[Call, int], x: Tensor, lengths: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    """One direction's history and last states. A state stays as it is once its sequence has ended."""
    (call, way), (w, r, b, p, *states) = static, operands
    functions = _activations(call)[way * len(DEFAULT_ACTIVATIONS[call.op]) :]
    cell = Cell(call, r, b[len(r) :], p, functions)

    def advance(old: Sequence[Tensor], item: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
        new, live = _CELLS[call.op](cell, item[1], *old), (item[0] < lengths)[:, None]
        return [jnp.where(live, *pair) for pair in zip(new, old)], jnp.where(live, new[0], 0)

    last, history = lax.scan(advance, states, (jnp.arange(len(x)), jnp.matmul(x, w.T) + b[: len(r)]))
    return history, *last


def _in_blocks(static: tuple[Call, int], x: Array, lengths: Array, *operands: Array) -> tuple[Array, ...]:
    """The same on blocks of one size, so that one compile serves all small batches and lengths."""
    (call, way), weights, (steps, batch, _) = static, operands[:4], x.shape
    spare, any_shape = (0, -batch % _BLOCK_BATCH), (Call(call.op, call.attrs, (), {}, wide=False), way)
    blocks = -(-steps // _BLOCK_STEPS) * -(-batch // _BLOCK_BATCH)
    if blocks * max(sum(each.size for each in weights), _A_CALL) > _MOST_BLOCKED:
        return on_xla(_scanned, any_shape, x, lengths, *operands)
    x, lengths = padded(x, [(0, -steps % _BLOCK_STEPS), spare, (0, 0)], 0), padded(lengths.astype(np.int64), [spare], 0)
    states = [np.array(padded(state, [spare, (0, 0)], 0)) for state in operands[4:]]
    history = np.empty((len(x), *states[0].shape), x.dtype)
    for row, step in itertools.product(range(0, batch, _BLOCK_BATCH), range(0, steps, _BLOCK_STEPS)):
        block = slice(step, step + _BLOCK_STEPS), (rows := slice(row, row + _BLOCK_BATCH))
        so_far = [state[rows] for state in states]
        history[block], *last = on_xla(_scanned, any_shape, x[block], lengths[rows] - step, *weights, *so_far)
        for old, new in zip(so_far, last):
            old[...] = new
    return history[:steps, :batch], *(state[:batch] for state in states)


def _guard(call: Call, x: Tensor, *operands: Tensor) -> None:
    if len(operands) > 3 and operands[3] is not None:
        require_lengths(operands[3], x.shape[1 if call["layout"] else 0])


def _recurrent(scan: Function, call: Call, *operands: Tensor) -> Tensor:
    x, w, r, b, lengths, h, c, p = map(as_computed, (*operands, *[None] * 5)[:8])
    if call["layout"]:
        x, h, c = (None if each is None else each.swapaxes(0, 1) for each in (x, h, c))
    (steps, batch, _), (ways, rows, hidden) = x.shape, r.shape
    b = np.zeros((ways, 2 * rows), x.dtype) if b is None else b
    p = np.zeros((ways, 3 * hidden), x.dtype) if p is None else p
    lengths = np.full(batch, steps) if lengths is None else lengths
    given = [h, c] if call.op == "LSTM" else [h]
    states = [np.zeros((ways, batch, hidden), x.dtype) if each is None else each for each in given]
    results = []
    for way in range(ways):
        backward = way == 1 or call["direction"] == "reverse"
        inputs = reversed_within(x, lengths) if backward else x
        history, *last = scan((call, way), inputs, lengths, *(each[way] for each in (w, r, b, p, *states)))
        xp = namespace(history)
        # onnxruntime gives zeros, not the initial state, for a sequence of no steps.
        last = [xp.where(lengths[:, None] > 0, state, 0) for state in last]
        results.append((reversed_within(history, lengths) if backward else history, *last))
    stacked = [xp.stack(each, -3) for each in zip(*results)]
    return [xp.moveaxis(each, -2, 0) if call["layout"] else each for each in stacked]


implements(*_CELLS, guard=_guard, step=partial(_recurrent, _in_blocks))(partial(_recurrent, _scanned))
