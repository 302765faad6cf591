"""Whatever the graph, its picture is whole: nothing overlaps, and every link joins its boxes."""

import itertools
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtensor as nbt
from nbtensor import nn
from nbtensor.display.explorer import Explorer, read_graph
from nbtensor.display.explorer.drawing import Drawing
from nbtensor.display.explorer.layout import WIDTH, arrange, lay_out


def outline_of(result, depth=None):
    root = result._node()
    snapshot = read_graph([root], {root: result._data}, lambda node: None)
    return Explorer(snapshot, depth).first.outline


@st.composite
def outlines(draw):
    """Runs of ops in nested scopes, with weights, branches and the odd long skip."""
    found = [nbt.ones(draw(st.sampled_from([(), (1,), (2, 2), (5, 5)])))]
    with nbt.record(keep=draw(st.booleans())):
        for _ in range(draw(st.integers(1, 10))):
            with ExitStack() as scopes:
                for name in draw(st.lists(st.sampled_from(["a", "a longer name"]), max_size=2)):
                    scopes.enter_context(nbt.scope(name))
                for _ in range(draw(st.integers(1, 4))):
                    back = draw(st.sampled_from([0, 0, 0, 1, 2, 9]))
                    other = found[-back:][0] if back else nn.Parameter(found[0])
                    found.append(found[-1] - other)
    return outline_of(found[-1], draw(st.sampled_from([None, 0, 1])))


def overlap(a, b):
    return a.x < b.right and b.x < a.right and a.y < b.bottom and b.y < a.bottom


def holds(area, x, y, slack=2):
    return area.x - slack <= x <= area.right + slack and area.y - slack <= y <= area.bottom + slack


@settings(max_examples=40, deadline=None, derandomize=True)
@given(outlines())
def test_boxes_keep_apart_within_their_frames_and_links_reach_them(outline):
    rows, _ = arrange(outline)
    assert sorted(id(box) for row in rows for box in row.boxes) == sorted(map(id, outline.boxes))
    assert {route.link for row in rows for route in row.routes} == set(outline.links)
    for above, row in itertools.pairwise([None, *rows]):
        assert not any(overlap(a, b) for a, b in itertools.combinations(row.boxes.values(), 2))
        for box, area in row.boxes.items():
            own = box.frame.lineage if box.frame else ()
            for frame, around in row.frames.items():
                assert overlap(around, area) == (frame in own)
        for route in row.routes:
            assert holds(row.boxes[route.link.target], *route.tip)
            if route.link.source in row.boxes:
                assert holds(row.boxes[route.link.source], *route.curve[0], slack=16)
            else:
                assert route.link.source is list(above.boxes)[-1]
    scene = Drawing(outline).scene()
    for words in scene.words:
        assert 0 <= words.area.x <= words.area.right <= scene.width
        assert 0 <= words.area.y <= words.area.bottom <= scene.height


@pytest.mark.parametrize("layers", [1, 4, 5])
def test_a_long_model_wraps_to_the_width_of_a_cell(layers):
    net = nn.Sequential(*(f for _ in range(layers) for f in (nn.Linear(20, 20), nn.ReLU())))
    with nbt.record():
        outline = outline_of(net(nbt.ones((60, 20))))
    rows, downward = arrange(outline)
    assert not downward
    for above, below in itertools.pairwise(rows):  # no row ends while the next would still fit
        assert lay_out([*above.boxes, *below.boxes], outline.links).width > WIDTH
    assert Drawing(outline).width <= WIDTH
