"""The card of a node, and the picture of a static graph."""

import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.display.explorer.boxes import KIND_COLOURS
from nbtensor.display.explorer.hierarchy import Role
from nbtensor.display.explorer.layout import lay_out


@pytest.fixture
def g():
    with nbt.Graph() as g:
        x = g.placeholder("<x>", (None, 2))
        with nbt.scope("parameters"):
            w = g.variable("w", nbt.random.normal(shape=(2, 1)))
            count = g.variable("count", nbt.zeros((), nbt.int64))
        with nbt.scope("layer"):
            out = g.output("out", x @ w + g.const("c", 3.0))
        tick = g.assign_add(count, 1)
        with nbt.scope("learning"), g.control_dependencies(tick):
            g.group(g.assign_sub(w, out.mean() * w), name="train")
    return g


def card(x):
    return x._repr_mimebundle_()["text/html"]


def test_a_card_says_what_a_node_is(g):
    assert repr(g["<x>"]) == "placeholder '<x>' <Tensor (batch, 2) float32 cpu>"
    assert "&lt;x&gt;" in card(g["<x>"]) and "<x>" not in card(g["<x>"])
    assert "not trained" in card(g["parameters/count"]) and "all 0" in card(g["parameters/count"])
    assert "layer/matmul (batch, 1), layer/c ()" in card(g["layer/out"])
    update = card(g["learning/assign_sub"])
    assert "parameters/w (2, 1)" in update and "assign_add" in update


def test_the_picture_tells_the_kinds_of_node_apart(g):
    view = nbt.show_graph(g, depth=1)
    lines = [" ".join(line.split()) for line in repr(view).splitlines()]
    assert lines[0] == "Static graph (9 operations · 2 parameters)"
    assert "<x> = placeholder (batch, 2)" in lines and "w = variable (2, 1) in parameters" in lines
    assert "c () in layer value 3" in lines
    waiting = [line for line in lines if " after " in line]
    assert len(waiting) == 1 and "mean(out)" in waiting[0]
    assert not any("random" in line or "uniform" in line for line in lines)
    assert all(colour in view.svg() and colour in view.dot() for colour in KIND_COLOURS.values())
    assert "stroke-dasharray" in view.svg() and "control dependency" in card(view)
    assert "<x>" not in view.svg() and view.html()  # which works out every step and card


def test_a_control_dependency_shows_beside_a_value_between_folded_scopes():
    with nbt.Graph() as g:
        w = g.variable("w", 1.0)
        with nbt.scope("first"):
            square, update = w * w, g.assign_add(w, 1)
        with nbt.scope("second"), g.control_dependencies(update):
            g.output("y", nbt.sin(square) + 1)
    view = nbt.show_graph(g, depth=0)
    assert repr(view).splitlines()[-1].endswith("after update")
    assert "stroke-dasharray" in view.svg() and "dashed" in view.dot()


def test_a_node_shows_only_what_it_needs(g):
    text = repr(nbt.show_graph(g["layer/out"]))
    assert text.startswith("Graph of out") and "count" not in text
    assert "empty" in repr(nbt.show_graph(nbt.Graph()))
    assert "learning" in card(g)


def test_a_model_with_its_optimiser_folds_into_a_few_boxes():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    with nbt.train_mode():
        g = nbt.Graph.from_model(model, nbt.ones((2, 3)))
    optim.Adam(model.parameters()).minimize(g["output"].sum())
    view = nbt.show_graph(g)
    assert "29 parameters" in repr(view) and len(repr(view).splitlines()) < 12
    assert "updates" in view.svg() and "random" not in repr(nbt.show_graph(g, depth=2))


def scopes_drawn(g):
    boxes = nbt.show_graph(g, depth=0)._explorer.first.outline.boxes
    return sorted(box.content.title for box in boxes if box.role is Role.SCOPE)


def test_a_scope_that_is_entered_again_is_one_box_if_the_order_allows():
    with nbt.Graph() as g:
        x = g.placeholder("x", (3,))
        with nbt.scope("loss"):
            penalty = (x * x).sum()
        with nbt.scope("net"):
            out = nbt.tanh(x) + 1
        with nbt.scope("loss"):  # it needs what came in between
            loss = out.sum() + penalty
        with nbt.scope("net"):  # what came in between needs its first visit
            g.output("other", nbt.exp(out) * 2)
    assert scopes_drawn(g) == ["loss", "net"]
    with g, nbt.scope("net"):  # one box would both feed the loss and follow it
        g.output("last", nbt.sin(loss) / 2)
    assert scopes_drawn(g) == ["loss", "net", "net"]


def test_in_a_downward_picture_a_name_covers_no_label_and_no_box():
    with nbt.Graph() as g:
        a, b = (g.placeholder(name, ("batch_size", "sequence_length")) for name in "ab")
        g.output("last_hidden_state", nbt.exp(a) + g.output("middle", nbt.sin(b)))
    outline = nbt.show_graph(g)._explorer.first.outline
    found = lay_out(outline.boxes, outline.links, downward=True)
    others = [*found.boxes.values(), *(route.label for route in found.routes if route.label)]
    assert len(found.captions) == 2
    for box, at in found.captions.items():
        at = at._replace(x=at.x + found.boxes[box].x, y=at.y + found.boxes[box].y)
        assert at.x >= 0 and at.right <= found.width
        for other in others:
            beside = at.right <= other.x or other.right <= at.x
            assert beside or at.bottom <= other.y or other.bottom <= at.y
