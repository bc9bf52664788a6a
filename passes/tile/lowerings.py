"""The table from a kind of work to the function that builds its loop nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from npulab.hw_model import KernelCost
from npulab.hw_model.workloads.describe import describe
from npulab.ir import Node, Value
from npulab.passes.rewrite import Rule
from npulab.passes.tile.builder import TileBuilder

Build: TypeAlias = Callable[[TileBuilder, Node, KernelCost], Sequence[Value]]


@dataclass(frozen=True)
class Lowering:
    build: Build
    takes: Callable[[Node], bool]
    prepare: Rule | None
    changes_special_values: Callable[[Node], bool]


LOWERINGS: dict[type, Lowering] = {}


def lowers(
    work: type,
    *,
    takes: Callable[[Node], bool] = lambda node: True,
    prepare: Rule | None = None,
    changes_special_values: Callable[[Node], bool] = lambda node: False,
) -> Callable[[Build], Build]:
    """Register `build(b, node, cost)` for a template's class of work. It gives the outputs, or raises NotTiled.

    The node's operands are the builder's inputs. `takes` says which of the nodes that do such work it is for.
    `prepare` is a rewrite rule that first splits off what the kernel does not do.
    """

    def register(build: Build) -> Build:
        LOWERINGS[work] = Lowering(build, takes, prepare, changes_special_values)
        return build

    return register


def lowering_of(node: Node) -> Lowering | None:
    """That of the one kernel which a node launches, beside its helpers."""
    takers = {work: lowering for work, lowering in LOWERINGS.items() if lowering.takes(node)}
    if not takers or not all(value.type.is_static for value in (*node.operands, *node.outputs)):
        return None
    return next((takers.get(type(launch.work)) for launch in describe(node) if not launch.part), None)
