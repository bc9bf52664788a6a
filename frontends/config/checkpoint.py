"""A model's weights in safetensors files, under the names that transformers gives them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from npulab.frontends.config.keys import Keys, read_json
from npulab.ir import Array, dims
from npulab.ir.core.dtypes import REALS
from npulab.ir.formats.dump import DumpFiles
from npulab.support.errors import InputError, MissingDataError
from npulab.support.text import printable

EMBEDDINGS = "embed_tokens.weight"
HEAD = "lm_head.weight"
_WEIGHT = re.compile(r"(model\.)?(embed_tokens|norm|lm_head|layers\..*)\.weight")
_WITHOUT = "weights=False builds the graph without them"


class Checkpoint:
    """Names are without the "model." that most of them have in a file."""

    def __init__(self, config: Path, files: Iterable[Path]) -> None:
        self._config = config
        self._places: dict[str, tuple[DumpFiles, str]] = {}
        self._read: set[str] = set()
        for file in files:
            for name in (tensors := DumpFiles(file)):
                if self._places.setdefault(name.removeprefix("model."), (tensors, name))[0] is not tensors:
                    raise InputError(printable(f"two files beside {config} hold {name}; keep one, or add their index"))

    @staticmethod
    def beside(config: Path) -> Checkpoint | None:
        folder = config.parent
        files = sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith("."))
        whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if whole in files:
            return Checkpoint(config, [whole])
        if files and index.exists():
            names = set(map(str, Keys(read_json(index), str(index)).nested("weight_map").values()))
            if lacking := names - {file.name for file in files}:
                raise MissingDataError(printable(f"{index} lists {min(lacking)}, which is not beside it; {_WITHOUT}"))
            return Checkpoint(config, [file for file in files if file.name in names])
        # Other such files, as of dumped activations or an adapter, may lie in the same folder.
        files = [file for file in files if any(map(_WEIGHT.fullmatch, DumpFiles(file)))]
        return Checkpoint(config, files) if files else None

    def read(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self._places:
            raise MissingDataError(f"the safetensors beside {self._config} lack {name}; {_WITHOUT}")
        self._read.add(name)
        if (array := self._stored(name)).shape != shape or array.dtype not in REALS:
            raise InputError(
                f"{self._config} makes {name} floats of {dims.spell(shape)}, but the safetensors beside it hold "
                f"{array.dtype.name}{dims.spell(array.shape)}; {_WITHOUT}"
            )
        return array

    def matrices(self, name: str, shape: tuple[int, ...]) -> Array:
        """A projection, or that of each expert, as (..., inputs, outputs). The files have those two the other way."""
        *stack, inputs, outputs = shape
        holder, _, part = name.rpartition(".")
        if not stack:
            return self.read(f"{name}.weight", (outputs, inputs)).T
        if f"{holder}.gate_up_proj" not in self._places:
            return np.stack([self.matrices(f"{holder}.{at}.{part}", (inputs, outputs)) for at in range(stack[0])])
        if part == "down_proj":
            return self.read(name, (*stack, outputs, inputs)).swapaxes(1, 2)
        gate, up = np.split(self.read(f"{holder}.gate_up_proj", (*stack, 2 * outputs, inputs)), 2, axis=1)
        return (gate if part == "gate_proj" else up).swapaxes(1, 2)

    def require_all_read(self) -> None:
        """A weight that is left over belongs to another model than the config's."""
        left = {name for name in self._places.keys() - self._read if not name.endswith("rotary_emb.inv_freq")}
        if HEAD in left and np.array_equal(self._stored(HEAD), self._stored(EMBEDDINGS)):
            left.remove(HEAD)
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise InputError(
                printable(f"the safetensors hold {min(left)}{more}, for which {self._config} has no place")
            )

    def _stored(self, name: str) -> Array:
        tensors, full_name = self._places[name]
        return tensors[full_name]
