"""Graph pictures, plots and the HTML report."""

import lazy_loader

# Lazy, so that drawing a graph starts neither matplotlib nor JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
