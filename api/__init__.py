"""Run NPU compiler graphs on JAX, check every pass numerically, and estimate buffers and latency."""

import lazy_loader

from npulab import viz as _viz
from npulab.ir import Graph as _Graph

# Lazy, so that loading and costing an ONNX file never starts JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_Graph._repr_svg_ = lambda graph: _viz.draw(graph).svg
