"""The pass manager, the rewrite driver, and one file a pass."""

import lazy_loader

# Lazy, so that the rewrite rules can be used without the checker, which starts JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
