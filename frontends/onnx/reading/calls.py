"""Reads the call of a function: as one node that carries its body, or inlined."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from npulab.frontends.onnx import foreign, tensors
from npulab.frontends.onnx.opsets.draft import Draft
from npulab.frontends.onnx.opsets.upgrade import upgrade
from npulab.frontends.onnx.protos import in_order, opsets_of
from npulab.frontends.onnx.reading.scope import UNREADABLE, Body, Scope
from npulab.ir import Emitter, Graph, Value
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.core.limits import check_nesting
from npulab.ir.core.marks import MADE_FOR, ONNX
from npulab.support.errors import ShapeError, UnsupportedError


class Calls:
    def __init__(self, read_node: Callable[[NodeProto, Scope], None], path: Path | None, guessed: set[str]) -> None:
        self._node, self._path, self._guessed = read_node, path, guessed

    def read(
        self,
        node: NodeProto,
        function: FunctionProto,
        call: Draft,
        attributes: Mapping[str, AttributeProto],
        caller: Scope,
        stays_whole: bool,
    ) -> list[Value | None]:
        defaulted = {**{each.name: each for each in function.attribute_proto}, **attributes}
        if not (stays_whole and any(call.outputs) and foreign.can_hold(defaulted)):
            return self._inline(function, call, attributes, caller)
        attrs = foreign.read_attributes(defaulted, partial(tensors.read_tensor, model_path=self._path))
        note = foreign.source_note(node, call.opset, attributes, call.outputs)
        self._guessed.update(formal for formal, name in zip(function.input, node.input) if name in self._guessed)
        body = self.body_of(
            function, call.inputs, attributes, note["results"], caller.opsets, (*caller.path, call.name)
        )
        attrs[DECOMPOSITION] = replace(body, marks={MADE_FOR: dict(attrs), ONNX: note})
        wishes = list(filter(None, call.outputs))
        results = caller.body.add(foreign.op_name(node), call.inputs, attrs, name=call.name, outputs=wishes).outputs
        self._guessed.update(name for formal, name in zip(function.output, node.output) if formal in self._guessed)
        return foreign.at_their_places(results, call.outputs)

    def old_form(self, node: NodeProto, call: Draft, attributes: Mapping[str, AttributeProto]) -> Sequence[Value]:
        """An old Softmax over several axes, as one node whose body flattens them. So it is saved as one again."""
        if call.op not in ("Softmax", "LogSoftmax", "Hardmax") or not any(call.outputs):
            return ()
        x = Value("x", call.x.type)
        upgrade(inner := replace(call, inputs=[x], attrs=dict(call.attrs), emitter=Emitter(["x"])))
        if not inner.emitter.nodes:
            return ()
        y = inner.emitter.add(inner.op, inner.inputs, inner.attrs, name="y").output
        marks = {MADE_FOR: call.attrs, ONNX: foreign.source_note(node, call.opset, attributes, call.outputs)}
        attrs = call.attrs | {DECOMPOSITION: Graph(call.op, (x,), tuple(inner.emitter.nodes), (y,), marks=marks)}
        return call.emitter.add(foreign.op_name(node), call.inputs, attrs, name=call.name, outputs=call.outputs).outputs

    def body_of(
        self,
        function: FunctionProto,
        operands: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        results: Sequence[int],
        opsets: Mapping[str, int],
        path: tuple[str, ...] = (),
    ) -> Graph:
        """The function as a graph for these operands, which gives the results at those places."""
        if results[-1] >= len(function.output):
            raise ShapeError(f"it has {len(function.output)} outputs, not {results[-1] + 1}")
        body = Body(GraphProto(node=function.node, value_info=function.value_info))
        names = chain(function.input, repeat("surplus"))
        inputs = [value and Value(body.value_names.fresh(name), value.type) for value, name in zip(operands, names)]
        wishes = [name if index in results else None for index, name in enumerate(function.output)]
        call = Draft(function.name, function.name, 0, inputs, {}, wishes, body)
        outputs = self._inline(function, call, attributes, Scope(body, opsets, path=path), prefix="")
        if UNREADABLE in outputs:
            raise UnsupportedError(())
        if len(present := list(filter(None, outputs))) < len(results):
            raise ShapeError(f"an output of the function {function.name!r} is an absent input")
        return Graph(function.name, tuple(filter(None, inputs)), tuple(body.nodes), tuple(present))

    def _inline(
        self,
        function: FunctionProto,
        call: Draft,
        attributes: Mapping[str, AttributeProto],
        caller: Scope,
        prefix: str | None = None,
    ) -> list[Value | None]:
        scope = Scope(
            caller.body,
            {**caller.opsets, **opsets_of(function)},
            path=(*caller.path, call.name) if prefix is None else caller.path,
            attributes={**{each.name: each for each in function.attribute_proto}, **attributes},
            prefix=f"{call.name}/" if prefix is None else prefix,
            results={formal: wish for formal, wish in zip(function.output, call.outputs) if wish},
            values={formal: call.input(index) for index, formal in enumerate(function.input)},
        )
        check_nesting(len(scope.path))
        if any(call.inputs[len(function.input) :]):
            raise ShapeError(f"it takes at most {len(function.input)} inputs, not {len(call.inputs)}")
        for node in in_order(function.node):
            self._node(node, scope)
        reader = f"the function {function.name!r}"
        return [scope.read(formal, reader) if wish else None for formal, wish in zip(function.output, call.outputs)]
