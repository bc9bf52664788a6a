"""Our allocator beside omnimalloc: python benchmarks/allocation.py FOLDER_OF_CSVS [MODEL.onnx ...]

A CSV has the columns lower, upper and size, as google/minimalloc's instances do. A model gives the blocks of its memory
plan, with free dimensions at 1 for the first axis and 128 for the others. Needs `pip install omnimalloc`.
"""

import argparse
import csv
import time
from pathlib import Path

import omnimalloc
from omnimalloc.allocators.supermalloc import SupermallocAllocator

import npulab
from npulab.hw_model import Table, plan_memory
from npulab.hw_model.allocation.packing import lower_bound, pack


def problems(folder, models):
    for path in sorted(Path(folder).glob("*.csv")):
        with path.open(newline="") as file:
            yield path.stem, [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]
    for path in models:
        graph = npulab.load(path)
        shapes = {
            value.name: [size if isinstance(size, int) else 128 if axis else 1 for axis, size in enumerate(value.shape)]
            for value in graph.inputs
        }
        blocks = plan_memory(graph, shapes).blocks
        yield Path(path).stem, [(b.first, b.last + 1, b.nbytes) for b in blocks if b.nbytes and not b.is_weight]


def ours(blocks):
    return max(offset + size for offset, (_, _, size) in zip(pack(*zip(*blocks)), blocks))


def theirs(blocks, timeout):
    wanted = tuple(omnimalloc.Allocation(id=i, start=s, end=e, size=size) for i, (s, e, size) in enumerate(blocks))
    return omnimalloc.allocate(omnimalloc.Pool(id=0, allocations=wanted), SupermallocAllocator(timeout=timeout)).size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--timeout", type=float, default=2.0, help="omnimalloc's seconds for each problem")
    arguments = parser.parse_args()
    table = Table()
    for name, blocks in problems(arguments.folder, arguments.models):
        row, bound = {"problem": name, "blocks": len(blocks)}, lower_bound(*zip(*blocks))
        for who, solve in (("npulab", ours), ("omnimalloc", lambda blocks: theirs(blocks, arguments.timeout))):
            start = time.perf_counter()
            row[f"{who}, % over the bound"] = 100 * (solve(blocks) / bound - 1)
            row[f"{who}, ms"] = 1e3 * (time.perf_counter() - start)
        table.append(row)
    print(table)


if __name__ == "__main__":
    main()
