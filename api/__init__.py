"""Run NPU compiler graphs on JAX, check every pass numerically, and estimate buffers and latency."""

import lazy_loader

# Lazy, so that loading and costing an ONNX file never starts JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
