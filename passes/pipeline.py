"""The built-in engines, and the passes that users can name."""

from npulab.passes import device, graph, kernel, tile

# Within a stage, engines run in this order.
ENGINES = (*graph.ENGINES, *device.ENGINES, *kernel.ENGINES, *tile.ENGINES)
OPTIONAL = (*graph.OPTIONAL, *device.OPTIONAL, *kernel.OPTIONAL, *tile.OPTIONAL)
