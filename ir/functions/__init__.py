"""Those of ONNX's function ops that an NPU runs as one kernel. Importing this package registers every file in it."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
