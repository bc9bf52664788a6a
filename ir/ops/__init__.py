"""Op definitions, one family a file. Importing this package registers every file in it."""

import importlib
import pkgutil

from npulab.ir.ops.definition import OPS, OpDef, Trait, define, has_trait

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPS", "OpDef", "Trait", "define", "has_trait"]
