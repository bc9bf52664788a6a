"""Which graph inputs need not be led to a region.

A region that is spared some gets as many probes and sizes directly, where they cost less and no earlier op blurs them.
If those do not clear it, it gets all the graph inputs after all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from npulab.equiv.align.likeness import form_without_weights, is_plain
from npulab.equiv.align.regions import Region
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.sizes import shape_at
from npulab.equiv.inputs.task import Task
from npulab.equiv.numeric.pair import RejectedError
from npulab.ir.core.graph import fingerprint


class Shortcuts:
    def __init__(self, task: Task, regions: Sequence[Region]) -> None:
        self.task, self.regions, self.base = task, regions, task.pool.small.case.sizes

    @cached_property
    def spared(self) -> set[Region]:
        """The plain parts of the graph that can be probed on their own at any size."""
        inputs = set(self.task.before.inputs)
        parts = (each for each in self.regions if not (each.is_output and inputs.issuperset(each.pair.leaves)))
        return {each for each in parts if each.stands_alone and is_plain(each) and self.has_inferred_shapes(each)}

    @cached_property
    def firsts(self) -> dict[Region, Region]:
        """Where several layers have the same rewrite, the first of them for each."""
        groups = defaultdict(list)
        for region in filter(self.spared.__contains__, self.regions):
            groups[form_without_weights(region, self.task.before)].append(region)
        return {region: group[0] for group in groups.values() if group[1:] for region in group}

    def has_inferred_shapes(self, region: Region) -> bool:
        values, real = self.task.before.values, self.task.pool.small.values(region.pair.leaves)
        return all(shape_at(values[term], self.base) == array.shape for term, array in real.items())

    def is_another_batch(self, region: Region, sample: Sample) -> bool:
        """Whether a region that slides over each image alike would only get another number of ordinary images."""
        if not (region in self.spared and sample.case.is_ordinary and self.task.crop(region.pair)):
            return False
        leaves = [self.task.before.values[term] for term in region.pair.leaves]
        shapes = [(shape_at(value, self.base), shape_at(value, sample.case.sizes)) for value in leaves]
        has_one_batch = len({(value.shape or ())[:1] for value in leaves}) == 1
        return has_one_batch and all(a and b and a[0] != b[0] and a[1:] == b[1:] for a, b in shapes)

    def likeness(self, region: Region, sample: Sample) -> object:
        """Equal for the same rewrite in several layers, where each gets floats of one shape and the same integers."""
        if region not in self.firsts:
            return None
        # At the usual sizes, nothing need run to tell the floats' shapes.
        terms = [term for term in region.pair.leaves if not (term.is_real and sample.case.sizes == self.base)]
        try:
            arrays = self.task.pool.cropped(sample, terms).values(terms)
        except RejectedError:
            return None
        return self.firsts[region], *(arrays[t].shape if t.is_real else fingerprint(arrays[t]) for t in terms)
