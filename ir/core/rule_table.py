"""How the folders above the IR keep their own rules for ops: a way to run one, a cost, a range."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from npulab.ir.core.definition import Trait, find_definition
from npulab.ir.core.graph import Node

Rule = TypeVar("Rule")


class RuleTable(Generic[Rule]):
    """Finds an op's own rule, or else that of one of its traits. `Trait.DECOMPOSED` has the rule that reads a body."""

    def __init__(self) -> None:
        self.by_op: dict[str, Rule] = {}
        self._by_trait: list[tuple[Trait, Rule]] = []

    def of(self, *keys: str | Trait) -> Callable[[Rule], Rule]:
        """Register a rule for ops and traits. Of an op's traits, the one that was registered first counts."""

        def register(rule: Rule) -> Rule:
            self.by_op.update((key, rule) for key in keys if isinstance(key, str))
            self._by_trait += [(key, rule) for key in keys if isinstance(key, Trait)]
            self._by_trait.sort(key=lambda entry: entry[0] == Trait.DECOMPOSED)  # a body is the last resort
            return rule

        return register

    def find(self, op: str, attrs: Mapping[str, Any]) -> Rule | None:
        if (own := self.by_op.get(op)) is not None:
            return own
        record = find_definition(op, attrs)
        return next((rule for trait, rule in self._by_trait if record and record.traits & trait), None)

    def get(self, node: Node) -> Rule | None:
        return self.find(node.op, node.attrs)
