"""Run NPU compiler graphs on JAX, check every pass numerically, and estimate buffers and latency."""

from importlib import import_module as _import

import lazy_loader

from npulab import viz as _viz
from npulab.ir import Graph as _Graph
from npulab.ir import Node as _Node

# Lazy, so that loading and costing an ONNX file never starts JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# What the IR offers to the folders above it, but cannot know itself.
_Graph._repr_svg_ = lambda graph: _viz.draw(graph).svg
_Node.onnx_spelling = lambda node, start: _import("npulab.frontends.onnx.opsets.spelling").opset_and_length(node, start)
