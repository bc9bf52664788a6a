"""What the user asks of a conversion, and how far a graph is from it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from npulab.equiv.checker import ordinary_inputs
from npulab.equiv.inputs.settings import Settings
from npulab.equiv.numeric.accuracy import output_error
from npulab.interp import run_steps
from npulab.interp.backend.feeds import read_feeds
from npulab.interp.step.nodes import require_runnable
from npulab.ir import Array, Graph
from npulab.ir.analysis.weights import require_weights
from npulab.ir.core import dtypes
from npulab.ir.formats.opset import Opsets
from npulab.passes.precision import tuning
from npulab.support.errors import ExecutionError, InputError, UnsupportedError

# Cast takes bfloat16 from this opset on.
_BFLOAT16_OPSET = 13


class Target:
    """A dtype, the error that is allowed, and the original's outputs on the samples."""

    def __init__(
        self, original: Graph, precision: Any, max_error: float | None, settings: Settings, opsets: Opsets
    ) -> None:
        self.original, self.settings, self.dtype = original, settings, _narrow_dtype(precision)
        self.opsets = opsets
        self.max_error = tuning.USUAL_ERROR[self.dtype.name] if max_error is None else max_error
        if not isinstance(self.max_error, Real) or not 0 < self.max_error < math.inf:
            raise InputError(f"the error to allow must be a positive number, such as 5e-3, not {max_error!r}")
        if original.level != "graph":
            raise InputError(f"the precision of a graph at the {original.level} level is fixed")
        if self.dtype == dtypes.BFLOAT16 and (opsets.last or _BFLOAT16_OPSET) < _BFLOAT16_OPSET:
            raise InputError(f"ONNX has no bfloat16 in opset {opsets.last}; allow a later one, as with --opset 22")
        require_weights(original, "choosing a precision")
        require_runnable(original)
        given = [read_feeds(original, sample) for sample in settings.samples(original)]
        self.is_random: bool = not given
        self.samples: list[dict[str, Array]] = given or _random_samples(original, settings)
        self._outputs: list[dict[str, Array]] = [run_steps(original, sample) for sample in self.samples]
        if not any(np.isfinite(array).any() for outputs in self._outputs for array in outputs.values()):
            raise InputError("the model gives no finite number on these inputs, so no error can be measured")

    def errors(self, graph: Graph) -> list[float]:
        """For each sample, the error at the worst output."""
        return [self._error(graph, sample, outputs) for sample, outputs in zip(self.samples, self._outputs)]

    def _error(self, graph: Graph, sample: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
        try:
            found = run_steps(graph, sample)
        except ExecutionError:  # rounding has pushed an index out of range
            return math.inf
        return max(output_error(found[name], array) for name, array in expected.items())


def _random_samples(graph: Graph, settings: Settings) -> list[dict[str, Array]]:
    seeds = range(settings.seed, settings.seed + tuning.RANDOM_SAMPLES)
    return [ordinary_inputs(graph, settings.shapes, seed, settings.ranges, settings.sizes) for seed in seeds]


def _narrow_dtype(precision: Any) -> dtypes.DType:
    try:
        if (dtype := dtypes.as_dtype(precision)).name in tuning.USUAL_ERROR:
            return dtype
    except UnsupportedError:
        pass
    raise InputError(f"the precision must be float16 or bfloat16, not {precision!r}")
