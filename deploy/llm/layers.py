"""Like layers are priced once: a short model has one of each kind, and says how many each stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from npulab.frontends.config.architecture import Architecture
from npulab.frontends.config.decoder import cache_inputs
from npulab.ir import Graph, Trait, has_trait
from npulab.support.errors import InputError

_BEFORE_ANY = -1


def shortened(model: Architecture) -> tuple[Architecture, tuple[int, ...]]:
    """The last layer stands for itself, since no layer follows it with which a compiler could fuse it."""
    kinds = Counter(model.layers[:-1])
    return replace(model, layers=(*kinds, model.layers[-1])), (*kinds.values(), 1)


def require_layers_apart(graph: Graph, layers: int) -> None:
    layer_of = {name: layer for layer in range(layers) for name in cache_inputs(layer)}
    for node in graph.nodes:
        if len({layer_of[value.name] for value in node.operands if value.name in layer_of}) > 1:
            raise InputError(
                f"the passes made one node of several layers, {node!r}, so that like layers cannot be counted; "
                "to shard the model, give devices instead of the pass"
            )


def repeats(graph: Graph, counts: Sequence[int]) -> dict[str, int]:
    """For each node of a short model's graph, how many it stands for.

    Passes may rename and fuse nodes, but they keep the inputs. So a node goes by the last layer on whose cache it
    depends. That cuts the graph into equal stretches, each from one layer's attention up to the next one's.
    """
    latest = dict.fromkeys((value.name for value in graph.inputs), _BEFORE_ANY)
    latest |= {name: layer for layer in range(len(counts)) for name in cache_inputs(layer)}
    stretches: dict[str, int] = {}
    for node in graph.nodes:
        read = [latest[value.name] for value in node.operands if value.name in latest]
        if read and not has_trait(node, Trait.SHAPE_ONLY):
            stretches[node.name] = max(read)
            latest.update((value.name, max(read)) for value in node.outputs)
    # What depends on no input, as a weight's dequantizer does, goes with its first reader.
    for node in reversed(graph.nodes):
        readers = (stretches[each.name] for value in node.outputs for each in graph.consumers[value.name])
        stretches.setdefault(node.name, min(readers, default=_BEFORE_ANY))
    return {name: 1 if layer == _BEFORE_ANY else counts[layer] for name, layer in stretches.items()}
