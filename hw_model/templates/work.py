"""What all kinds of work and of tiling have in common. None of it depends on a chip or on a graph."""

from __future__ import annotations

import operator
from typing import Any, ClassVar, Protocol

from npulab.ir import DType
from npulab.ir.core.dtypes import BITS
from npulab.support.errors import InputError

# The cube works on blocks of 16 rows by 32 bytes, and the vector unit on runs of 32 bytes.
CUBE_ROWS = 16
BLOCK_BYTES = 32


def ceil_div(count: Any, step: Any) -> Any:
    return -(-count // step)


def round_up(count: Any, step: Any) -> Any:
    return ceil_div(count, step) * step


def width(dtype: DType) -> float:
    """Bytes an element."""
    return BITS[dtype] / 8


def block_elements(dtype: DType) -> int:
    """The depth of one cube block."""
    return BLOCK_BYTES * 2 if BITS[dtype] <= 4 else BLOCK_BYTES // int(dtype.itemsize)


def accumulator_bytes(dtype: DType) -> int:
    return max(4, BITS[dtype] // 8)


def require_counts(owner: object, *names: str) -> None:
    for name in names:
        given = getattr(owner, name)
        is_shape = str(type(owner).__annotations__[name]).startswith("tuple")
        try:
            counts = tuple(map(operator.index, given if is_shape else [given]))
        except TypeError:
            counts = (0,)
        if not all(0 < count < 2**62 for count in counts):
            raise InputError(f"{type(owner).__name__}: {name} must be whole and positive, not {given!r}")
        object.__setattr__(owner, name, counts if is_shape else counts[0])


def require_flags(owner: object, *names: str) -> None:
    for name in names:
        if (given := getattr(owner, name)) not in (False, True):
            raise InputError(f"{type(owner).__name__}: {name} must be True or False, not {given!r}")


class Work(Protocol):
    """What one kernel has to do. It is frozen, since like kernels share one search."""

    def __hash__(self) -> int: ...

    @property
    def dtype(self) -> Any:
        """The type that it mainly works on."""

    @property
    def flops(self) -> int: ...

    @property
    def read_bytes(self) -> tuple[float, ...]:
        """The stored size of each tensor that it reads."""

    @property
    def written_bytes(self) -> float: ...


class Tiling(Protocol):
    """How a kernel is cut into tiles. It is a frozen dataclass."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __hash__(self) -> int: ...

    @property
    def cores(self) -> int | None: ...
