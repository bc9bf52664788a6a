"""A chip: its data-sheet figures, the coefficients fitted to it, and the error that the fit left."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any

from npulab.hw_model.target.coefficients import Coefficients
from npulab.ir import DType
from npulab.ir.core.dtypes import BITS, FLOAT32, FLOATS
from npulab.support.text import html_table, text_table

BUFFERS = ("l1", "l0a", "l0b", "l0c", "ub")
# Every slot in a buffer starts at a multiple of this, and so does every block in global memory.
ALIGNMENT = {"gm": 512, "l1": 32, "l0a": 512, "l0b": 512, "l0c": 64, "ub": 32}


@dataclass(frozen=True)
class Accuracy:
    """The cross-validated absolute error on one kind of kernel, in percent."""

    kind: str
    dtypes: tuple[str, ...]
    rows: int
    median: float
    p90: float
    # What the measured kernels covered: the bytes that one reads and writes, and whether matmuls had a batch.
    least_bytes: int = 0
    most_bytes: int = 2**62
    batched: bool = False
    spread: float = 0.0  # the error in log time that four in five of them stayed within
    # The chip that was measured, where a file adds one kind of kernel to the fit that it takes from its base.
    measured_on: str = ""


@dataclass(frozen=True, repr=False)
class Chip:
    """Sizes are for one core, but for L2 and global memory. A rate is in bytes a cycle for one core."""

    name: str
    cube_cores: int
    vector_cores: int
    clock_mhz: float
    gm_bytes: int
    l2_bytes: int
    l1_bytes: int
    l0a_bytes: int
    l0b_bytes: int
    l0c_bytes: int
    ub_bytes: int
    gm_gb_per_s: float
    l2_read_rate: float
    l2_write_rate: float
    l0a_rate: float
    l0b_rate: float
    ub_rate: float
    vector_bytes: int  # what the vector unit takes in one cycle
    gm_line_bytes: int  # rows that start on a multiple of this are read at full speed
    cube_depth_float16: float  # the cube does 16 x 16 x depth multiply-adds a cycle
    cube_depth_float32: float
    paths: tuple[str, ...]
    # A file may leave these out.
    cube_depth_hf32: float = 0  # for float32 operands that may be rounded to 11 bits of fraction; 0 without that mode
    missing_dtypes: tuple[str, ...] = ()
    # The links between devices, in one direction. A chip without them takes no collectives.
    link_gb_per_s: float = 0  # from one device to all others
    pair_gb_per_s: float = 0  # from one device to one other
    link_devices: int = 0  # in one server
    remote_gb_per_s: float = 0  # from one device to those in other servers
    coefficients: Coefficients = field(default_factory=Coefficients)
    fitted_on: str = ""  # the name of the chip whose measurements gave the coefficients
    accuracy: tuple[Accuracy, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Of numbers alone, so that it holds in another process too."""
        return hash((*(getattr(self, name) for name in FIGURES if name not in LISTS), self.coefficients))

    @cached_property
    def buffers(self) -> Mapping[str, int]:
        """The size of each on-chip buffer."""
        return {name: getattr(self, f"{name}_bytes") for name in BUFFERS}

    def cube_depth(self, dtype: DType) -> float:
        if BITS[dtype] <= 16:
            return self.cube_depth_float16 * (16 // max(BITS[dtype], 4))
        # The cube has no wide integers and no float64: they are taken to need several float32 products each.
        return self.cube_depth_float32 / (1 if dtype == FLOAT32 else 4 if dtype in FLOATS else BITS[dtype] / 8)

    def peak_flops(self, dtype: DType) -> float:
        """The cube's operations a second, with a multiply-add as two."""
        return 2 * 16 * 16 * self.cube_depth(dtype) * self.cube_cores * self.clock_mhz * 1e6

    def _rows(self) -> list[tuple[str, Any, str]]:
        return [(name, getattr(self, name), self.sources.get(name, "")) for name in FIGURES]

    def __str__(self) -> str:
        return text_table((self.name, "value", "source"), self._rows())

    def __repr__(self) -> str:
        return f"<Chip {self.name!r}: {self.cube_cores} cube and {self.vector_cores} vector cores>"

    def _repr_html_(self) -> str:
        return html_table((self.name, "value", "source"), self._rows())


LISTS = ("paths", "missing_dtypes")
# Each data-sheet figure, with the name of its type.
FIGURES = {item.name: str(item.type) for item in fields(Chip) if item.type in ("int", "float") or item.name in LISTS}
REQUIRED = tuple(item.name for item in fields(Chip) if item.name in FIGURES and item.default is MISSING)
