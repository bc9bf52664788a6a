"""Passes that lower a graph to the tile level, and rewrite its tiled kernels."""

from npulab.passes.base import Engine, Pass, Stage
from npulab.passes.tile import lower_attention, lower_convolution, lower_fused, lower_matmul  # noqa: F401
from npulab.passes.tile.builder import TileBuilder
from npulab.passes.tile.common_operations import CommonOperationEliminate, TileOpError
from npulab.passes.tile.lowerings import lowers
from npulab.passes.tile.nest import Cut, NotTiled, Slots
from npulab.passes.tile.tiling import TileKernels
from npulab.passes.tile.unroll import UnrollTiles

__all__ = [
    "ENGINES",
    "OPTIONAL",
    "CommonOperationEliminate",
    "Cut",
    "NotTiled",
    "Slots",
    "TileBuilder",
    "TileKernels",
    "TileOpError",
    "UnrollTiles",
    "lowers",
]

ENGINES: tuple[Engine, ...] = (
    Engine(
        "tile", {Stage.ORIGINAL_GRAPH: [TileKernels()], Stage.FUSED_GRAPH: [CommonOperationEliminate()]}, level="tile"
    ),
)
# Passes that no engine runs, but a user may ask for.
OPTIONAL: tuple[Pass, ...] = (UnrollTiles(),)
