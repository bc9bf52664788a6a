"""A template for each kind of kernel: its work, its tilings, their bytes and their time.

Importing this package registers every template in it.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
