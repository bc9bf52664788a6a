"""What the tests of the device level share."""

from dataclasses import replace

import numpy as np

import npulab
from npulab.ir.analysis.inference import map_values
from npulab.ir.core.marks import OFFSET
from npulab.passes import device
from npulab.passes.base import schedule

DEVICE_PASSES = [*schedule(device.ENGINES), device.PLAN_MEMORY]


def feeds_for(graph, seed=0):
    rng = np.random.default_rng(seed)
    return {value.name: np.asarray(rng.uniform(-7, 7, value.shape)).astype(value.dtype) for value in graph.inputs}


def apply(graph, *passes, **options):
    """These passes, or else all those of the device level, without the checker."""
    return npulab.optimize(graph, list(passes) or DEVICE_PASSES, check=False, **options)


def notes(result):
    return "\n".join(note for step in result.steps for note in step.notes)


def count(graph, op):
    return sum(node.op == op for node in graph.walk())


def offset(graph, name):
    return graph.values[name].marks[OFFSET]


def placed(graph, **offsets):
    """The graph with these offsets in place of its own."""
    return map_values(graph, lambda v: replace(v, marks={OFFSET: offsets[v.name]}) if v.name in offsets else v)


def assert_same_results(before, after, mode="memory", feeds=None, **options):
    feeds = feeds_for(after) if feeds is None else feeds
    wanted, found = npulab.run(before, feeds, **options), npulab.run(after, feeds, mode, **options)
    assert list(found) == list(wanted)
    for name in wanted:
        np.testing.assert_array_equal(found[name], wanted[name], strict=True)
