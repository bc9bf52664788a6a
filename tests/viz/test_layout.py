import itertools
import random

import pytest

from npulab.viz.layout import lay_out


@pytest.mark.parametrize("seed", range(25))
def test_edges_point_down_and_nothing_overlaps(seed):
    rng = random.Random(seed)
    count = rng.randint(2, 40)
    sizes = [(rng.randint(30, 300), rng.randint(20, 80)) for _ in range(count)]
    edges = [tuple(sorted(rng.sample(range(count), 2))) for _ in range(rng.randint(0, 2 * count))]
    layout = lay_out(sizes, edges)
    for source, target in edges:
        assert layout.boxes[source].y + sizes[source][1] < layout.boxes[target].y
    spots = [*layout.boxes, *layout.lanes]
    for a, b in itertools.combinations(spots, 2):
        assert abs(a.x - b.x) > (a.width + b.width) / 2 or a.y + a.height < b.y or b.y + b.height < a.y
    assert all(-0.01 <= spot.x - spot.width / 2 <= layout.width - spot.width + 0.01 for spot in spots)
    assert all(0 <= spot.y <= layout.height - spot.height for spot in spots)


def test_a_chain_is_straight_and_long_edges_of_one_box_share_a_lane():
    layout = lay_out([(100, 20)] * 6, [*itertools.pairwise(range(6)), (0, 3), (0, 4), (0, 5)])
    assert max(box.x for box in layout.boxes) - min(box.x for box in layout.boxes) < 20
    assert len(layout.lanes) == 4
