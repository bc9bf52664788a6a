"""The functions of a model that is being written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto, numpy_helper

from npulab.frontends.onnx.contrib import is_contrib
from npulab.frontends.onnx.foreign import note_of
from npulab.frontends.onnx.protos import Key, key_of, opsets_of, walk
from npulab.frontends.onnx.reading.reader import Reader
from npulab.ir import OPS, Graph, Node
from npulab.ir.core.marks import ONNX
from npulab.ir.ops.control import with_typed_bodies
from npulab.support.errors import NpulabError


class FunctionTable:
    """A function of the source goes back as it was, if it still means what the node does. Any other is written anew."""

    def __init__(self, graph: Graph, opset: int) -> None:
        header = graph.marks.get(ONNX, {})
        # A function must be in its model's opset.
        stored = header.get("functions", ()) if header.get("versions", (0, 0))[1] == opset else ()
        self._source = Reader(ModelProto(functions=map(FunctionProto.FromString, stored)))
        self._opsets = {**header.get("imports", {}), "": opset}
        self._overloads: dict[bytes, str] = {}
        self.written: dict[Key, FunctionProto] = {}

    def define(self, node: Node, call: NodeProto, write: Callable[[], FunctionProto]) -> None:
        """See that the call has its function, and point it there."""
        if self._means_the_same(node, call):
            return self._copy(key_of(call))
        _refer_to_attributes(function := write(), call)
        content = function.SerializeToString(deterministic=True)
        if content not in self._overloads:
            # One name may have several bodies, for other dtypes or attributes.
            keys = ((call.domain, call.op_type, str(number or "")) for number in count())
            key = next(key for key in keys if key not in self.written and key not in self._source.functions)
            self._overloads[content], self.written[key] = key[2], function
            function.MergeFrom(FunctionProto(overload=key[2] or None))
        call.ClearField("overload")
        call.MergeFrom(NodeProto(overload=self._overloads[content] or None))
        call.output[:] = list(filter(None, call.output))

    def imports(self) -> Mapping[str, int]:
        return {domain: version for each in self.written.values() for domain, version in opsets_of(each).items()}

    def _means_the_same(self, node: Node, call: NodeProto) -> bool:
        function, body = self._source.functions.get(key_of(call)), with_typed_bodies(node).decomposition
        if function is None or body is None or not (results := note_of(node).get("results")):
            return False
        # An op that is known here alone needs a function too, which the source lacks.
        if any(each.op in OPS and each.decomposition and not is_contrib(each) for each in body.walk()):
            return False
        attributes = {each.name: each for each in call.attribute}
        try:
            again = self._source.calls.body_of(function, node.inputs, attributes, results, self._opsets)
        except NpulabError:
            return False
        return again.digest == replace(body, marks={}).digest

    def _copy(self, key: Key) -> None:
        if key in self._source.functions and key not in self.written:
            for inner in walk(self._source.functions[key].node):
                self._copy(key_of(inner))
            self.written[key] = self._source.functions[key]


def _refer_to_attributes(function: FunctionProto, call: NodeProto) -> None:
    """Take each float that the call has as an attribute from there, so that calls with other values share the body."""
    names = {each.f: each.name for each in call.attribute if each.type == AttributeProto.FLOAT and each.f}
    for node in function.node:
        for each in node.attribute:
            is_scalar = node.op_type == "Constant" and each.t.data_type == TensorProto.FLOAT and not each.t.dims
            number = numpy_helper.to_array(each.t).item() if is_scalar else each.f
            if number in names:
                own = "value_float" if is_scalar else each.name
                each.CopyFrom(AttributeProto(name=own, ref_attr_name=names[number], type=AttributeProto.FLOAT))
