"""Dumps as other tools make them: from onnxruntime, then narrowed, thinned or with a planted fault."""

import copy

import numpy as np
import onnx
from onnx import numpy_helper
from onnx_oracle import session


def from_onnxruntime(model, feeds):
    """The inputs and every node's results, in running order."""
    model = copy.deepcopy(model)
    names = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return feeds | dict(zip(names, session(model).run(names, feeds)))


def narrowed(tensors, dtype="float16"):
    with np.errstate(over="ignore"):
        return {name: array.astype(dtype) if array.dtype == np.float32 else array for name, array in tensors.items()}


def thinned(tensors, feeds, step, start=0):
    return feeds | {name: tensors[name] for name in [name for name in tensors if name not in feeds][start::step]}


def with_scaled_constant(model, node_name, factor, position=1):
    """A copy in which one node reads its constant times the factor."""
    model = copy.deepcopy(model)
    node = next(node for node in model.graph.node if node.name == node_name)
    constants = {each.output[0]: each.attribute[0].t for each in model.graph.node if each.op_type == "Constant"}
    old = numpy_helper.to_array((constants | {t.name: t for t in model.graph.initializer})[node.input[position]])
    node.input[position] = f"{node_name}/planted"
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(old * factor, old.dtype), node.input[position]))
    return model


def doubled_scales(model):
    """For each weight's scale, the module that it belongs to, and what makes the model with that scale doubled."""
    scales = {tensor.name for tensor in model.graph.initializer if tensor.name.endswith("_scale")}
    for node in model.graph.node:
        if len(node.input) > 1 and node.input[1] in scales:
            yield node.name.rpartition("/")[0], lambda node=node: with_scaled_constant(model, node.name, 2)
