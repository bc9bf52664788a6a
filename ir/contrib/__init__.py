"""Fused ops, each defined by a body as a user's op is. Importing this package registers every file in it.

Most are onnxruntime's own. Their operands, attributes and defaults are those of its schemas, and where those leave a
matter open, its CPU kernels settle it.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
