"""A kind of kernel as one registered object. The search, the fit, the trust and the plots know only this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import asdict, fields
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from npulab.hw_model.target.chip import ALIGNMENT, Chip
from npulab.hw_model.target.coefficients import EFFECTS, Effect
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.work import Tiling, Work
from npulab.ir import DType
from npulab.support.errors import InputError

W = TypeVar("W", bound=Work)
T = TypeVar("T", bound=Tiling)
TemplateClass = TypeVar("TemplateClass", bound="type[Template[Any, Any]]")
# A slot's name, its buffer, and the columns "nbytes" (of one copy) and "copies".
Slots: TypeAlias = list[tuple[str, str, Columns]]


class Template(ABC, Generic[W, T]):
    """All candidate tilings are priced at once: `t` has a column for each field of the tiling and each trip count.

    The loop nest, from `candidates` to `path_bytes`, is exact. `counts` is free of coefficients too, so that a fit
    need only call `times` again.
    """

    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]] = ()  # by which its errors are told apart, if not just by its name
    work_type: type[W]
    tiling_type: type[T]
    coefficients: ClassVar[Mapping[str, Effect]] = {}
    weight_reads: ClassVar[tuple[int, ...]] = ()  # which of its reads are weights, and so cold inside a network
    # The error in log time beyond which a fit takes a kernel for an outlier.
    noise: ClassVar[float] = 0.1
    # The error in log time that four in five kernels stay within where the measurements do not reach.
    transfer_error: ClassVar[float] = 0.4

    @abstractmethod
    def candidates(self, work: W, chip: Chip) -> Columns:
        """The tilings to try. Those that overfill a buffer are dropped afterwards."""

    def columns_of(self, work: W, tiling: T) -> Columns:
        """A tiling that the user gave, as the only candidate."""
        return {name: np.array([item], float) for name, item in asdict(tiling).items() if item is not None}

    def tiling_of(self, row: Columns) -> T:
        kinds = {item.name: bool if item.type in ("bool", bool) else int for item in fields(self.tiling_type)}
        return self.tiling_type(**{name: kind(row[name]) for name, kind in kinds.items()})

    def all_cores(self, chip: Chip) -> int:
        return chip.cube_cores

    @abstractmethod
    def trips(self, work: W, chip: Chip, t: Columns) -> Columns:
        """How often each loop runs: at least "tiles", and the "cores" that get one."""

    def tails(self, work: W, tiling: T) -> tuple[int, ...]:
        return ()

    def slots(self, work: W, chip: Chip, t: Columns) -> Slots:
        return []

    def path_bytes(self, work: W, chip: Chip, t: Columns) -> Columns:
        """The valid bytes on each path, over all cores."""
        return {}

    @abstractmethod
    def counts(self, work: W, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
        """All that `times` needs, under the same names for every work. `warm` is L2's part of each read."""

    @abstractmethod
    def times(self, c: Columns, chip: Chip) -> Columns:
        """Microseconds for "latency", "launch" and the pipes in use, and the "memory_bytes" that L2 lets through."""

    def dtypes(self, work: W) -> list[DType]:
        """Those that the chip must have."""
        return [work.dtype, getattr(work, "out_dtype", work.dtype)]

    def cube_flops(self, work: W, chip: Chip) -> float | None:
        """The cube's peak operations a second on this work, or None if it does not use the cube."""
        return None

    def roof(self, work: W, chip: Chip) -> tuple[str, float]:
        """The unit that bounds its arithmetic, and that unit's billions of operations a second."""
        if peak := self.cube_flops(work, chip):
            return f"cube, {work.dtype.name}", peak / 1e9
        size = max(work.dtype.itemsize, 2)
        return f"vector, {8 * size} bits", chip.vector_cores * chip.vector_bytes / size * chip.clock_mhz / 1e3

    def group(self, work: W) -> Hashable:
        """Cross-validation holds out the kernels of one group together."""
        return work

    def is_batched(self, work: W) -> bool:
        """Whether it is of a sort that kernels without a batch say little about."""
        return False


TEMPLATES: dict[type, Template[Any, Any]] = {}


def register_template(kind: TemplateClass) -> TemplateClass:
    """A class decorator. Chip files may name the template's coefficients from then on."""
    template = kind()
    # The same class may come again, as when a notebook's cell runs twice.
    others = [each for each in TEMPLATES.values() if repr(type(each)) != repr(kind)]
    for other in others:
        if other.name == template.name or other.work_type is template.work_type:
            raise InputError(f"the template {other.name!r} has the name or the work of {kind.__name__} already")
        if taken := other.coefficients.keys() & template.coefficients.keys():
            raise InputError(f"the coefficient {min(taken)} belongs to the template {other.name!r}")
    for name, effect in template.coefficients.items():
        if not 0 < effect.low <= effect.prior <= effect.high or effect.low == effect.high:
            raise InputError(f"the coefficient {name} needs a positive range that holds its prior, not {effect}")
    TEMPLATES[template.work_type] = template
    EFFECTS.update(template.coefficients)
    return kind


def template_of(work: Work) -> Template[Any, Any]:
    if type(work) not in TEMPLATES:
        raise InputError(f"no template is registered for work of the class {type(work).__name__}")
    return TEMPLATES[type(work)]


def aligned_slots(*wanted: tuple[str, str, Any, Any]) -> Slots:
    """From each slot's name, buffer, bytes and copies."""
    return [
        (name, buffer, {"nbytes": np.ceil(nbytes / ALIGNMENT[buffer]) * ALIGNMENT[buffer], "copies": copies})
        for name, buffer, nbytes, copies in wanted
    ]


def crossed(*tables: Columns) -> Columns:
    """Every row of each table with every row of the others."""
    sizes = [len(next(iter(table.values()))) for table in tables]
    rows = np.indices(sizes).reshape(len(sizes), -1)
    return {name: np.asarray(column, float)[row] for table, row in zip(tables, rows) for name, column in table.items()}


def table(names: str, rows: Any) -> Columns:
    """Distinct rows, in order, as columns with the names in one string."""
    return dict(zip(names.split(), np.array(sorted(set(rows)), float).reshape(-1, len(names.split())).T))


def joined(*tables: Columns) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def select(columns: Columns, index: Any) -> Columns:
    return {
        name: column[index] if isinstance(column, np.ndarray) and column.ndim else column
        for name, column in columns.items()
    }
