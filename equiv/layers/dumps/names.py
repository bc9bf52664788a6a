"""Finds the value that a dumped tensor's name stands for: its own name, that as a file's name, or Huawei's."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npulab.ir import Graph, Node, Value
from npulab.support.errors import InputError

# NODE.INDEX.TIMESTAMP, as Huawei's tools dump a reference.
_OF_A_REFERENCE = re.compile(r"(?P<node>[^.]+)\.(?P<index>[0-9]{1,9})\.(?P<time>[0-9]{16})")
# OP_TYPE.NODE.TASK.STREAM.TIMESTAMP, as a device does, and what converting that to .npy may add.
_OF_A_DEVICE = re.compile(
    r"[^.]+\.(?P<node>[^.]+)(?:\.[0-9]+){1,2}\.(?P<time>[0-9]{16})(?:\.(?P<port>input|output))?(?:\.(?P<index>[0-9]{1,9}))?"
)
_INDEXED = re.compile(r"(.+):([0-9]{1,9})")
RAW_INPUT = re.compile(r"(?:.*/)?input_([0-9]{1,9})\.bin")


class _Claim(NamedTuple):
    """Of several for one value the least counts: a result before its copy as an operand, and the first run's."""

    is_operand: bool
    time: int
    key: str


@dataclass
class Naming:
    # Each value's key in the dump.
    keys: dict[str, str] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)
    # Further dumps of a value that has one, as of a node that ran twice.
    repeated: list[str] = field(default_factory=list)


def match_names(graph: Graph, keys: Iterable[object]) -> Naming:
    finder, naming = _Finder(graph), Naming()
    claims: dict[str, list[_Claim]] = defaultdict(list)
    for key in keys:
        if not isinstance(key, str):
            raise InputError(f"a dump's keys must be the names of values, not {key!r}")
        if found := finder.find(key):
            claims[found[0].name].append(found[1])
        else:
            naming.unmatched.append(key)
    for name, rivals in claims.items():
        first, *others = sorted(rivals)
        naming.keys[name] = first.key
        naming.repeated += [claim.key for claim in others if not claim.is_operand]
    return naming


def _as_a_file(name: str) -> str:
    return re.sub(r'[./\\ :*?"<>|]', "_", name)


class _Finder:
    """Where two names make the same file name, that file matches neither."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values: dict[str, list[Value]] = defaultdict(list)
        for name, value in graph.values.items():
            self.values[_as_a_file(name).lstrip("_")].append(value)
        self.nodes: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self.nodes[_as_a_file(node.name)].append(node)

    def find(self, key: str) -> tuple[Value, _Claim] | None:
        if value := self.graph.values.get(key) or self.graph.values.get(f"/{key}"):
            return value, _Claim(False, -1, key)
        if len(alike := self.values.get(_as_a_file(key).lstrip("_"), [])) == 1:
            return alike[0], _Claim(False, 0, key)
        if value := self._by_node(key):
            return value, _Claim(False, 1, key)
        if raw := RAW_INPUT.fullmatch(key):
            value = _at(self.graph.inputs, raw[1])
            return value and (value, _Claim(True, 0, key))
        file = key.rpartition("/")[2]
        if not (parts := _OF_A_REFERENCE.fullmatch(file) or _OF_A_DEVICE.fullmatch(file)):
            return None
        name, is_operand = _as_a_file(parts["node"]), parts.groupdict().get("port") == "input"
        if name not in self.nodes and name.startswith("input_") and name.removeprefix("input_") in self.nodes:
            name, is_operand = name.removeprefix("input_"), True
        # Nothing says in which order a fused kernel takes its operands.
        nodes = self.nodes.get(name, []) if is_operand else self._last_fused(name)
        if len(nodes) != 1:
            return None
        value = _at(nodes[0].inputs if is_operand else nodes[0].outputs, parts["index"] or "0")
        return value and (value, _Claim(is_operand, int(parts["time"]), key))

    def _by_node(self, key: str) -> Value | None:
        """NODE or NODE:INDEX. TensorFlow's tools give a value's name that index too."""
        name, index = parts.groups() if (parts := _INDEXED.fullmatch(key)) else (key, "0")
        if len(nodes := self.nodes.get(_as_a_file(name), [])) == 1:
            return _at(nodes[0].outputs, index)
        return self.graph.values.get(name) if index == "0" else None

    def _last_fused(self, name: str) -> list[Node]:
        """A fused kernel bears its nodes' names run together, and gives the result of the one that runs last."""
        if name in self.nodes:
            return self.nodes[name]
        splits: dict[int, list[str]] = {0: []}
        for end in range(1, len(name) + 1):
            if (start := next((start for start in splits if name[start:end] in self.nodes), None)) is not None:
                splits[end] = [*splits[start], name[start:end]]
        groups = [self.nodes[part] for part in splits.get(len(name), ())]
        return max(groups, key=lambda nodes: self.graph.nodes.index(nodes[0]), default=[])


def _at(values: Sequence[Value | None], index: str) -> Value | None:
    return values[int(index)] if int(index) < len(values) else None
