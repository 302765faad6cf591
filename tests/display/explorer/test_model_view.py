"""The model view, and the replay that gives it every value."""

import json
import re
from functools import reduce
from html import unescape
from types import SimpleNamespace

import numpy as np
import pytest
from explorer_driver import Driver, plain

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.display.explorer import archive, items
from nbtensor.display.explorer.model import details, pictures
from nbtensor.display.explorer.model.outcome import grad_cam
from nbtensor.display.explorer.model.reading import BEST, Reading
from nbtensor.display.explorer.page import source_html

pytestmark = pytest.mark.filterwarnings("error")

WORDS = ["<b>", *["the", "cat", "sat", "on", "a", "mat", "dog"]]
CLASSES = ["ant", "bee", "cow"]


class Residual(nn.Module):
    def __init__(self):
        self.conv, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()

    def forward(self, x):
        return x + self.act(self.conv(x))


class Classifier(nn.Module):
    def __init__(self):
        self.stem, self.head = nn.Conv2d(1, 4, 3), nn.Linear(4, 3)
        self.blocks = nn.ModuleList(Residual() for _ in range(3))

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


class Speaker(nn.Module):
    def __init__(self):
        self.embed, self.head = nn.Embedding(8, 6), nn.Linear(6, 8)
        self.attn = nn.MultiheadAttention(6, 2, batch_first=True)
        self.lstm = nn.LSTM(6, 6, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.lstm(x + self.attn(x, x, x, is_causal=True)[0])[0])


class Clicker:
    def __init__(self, view):
        self.explorer = view._explorer
        self.model = self.explorer.model
        self.reply = self.explorer.opening()["layers"]

    def ask(self, **changes):
        reply = self.explorer.answer({"layers": self.reply["state"] | changes})
        self.reply = json.loads(json.dumps(reply, allow_nan=False))
        return self

    def find(self, text):
        return self.ask(search=text, key="find").ask(search="")

    def pane(self, name):
        return unescape(plain(self.reply["panes"][name]))

    def layer(self, path):
        return next(x for x in self.model.layers.numbered if x.path == path)

    def reading(self, **options):
        return Reading(self.model.snapshot, self.model.layers, self.model.labels, **options)


@pytest.fixture
def classifier():
    nbt.random.seed(0)
    return Classifier(), nbt.random.normal(0, 1, (5, 1, 8, 8))


@pytest.fixture
def speaker():
    nbt.random.seed(0)
    return Speaker(), nbt.tensor([[1, 2, 3, 0], [1, 7, 3, 4]])


@pytest.mark.parametrize(("which", "labels"), [("classifier", CLASSES), ("speaker", WORDS)])
def test_every_layer_shows_its_value_and_gradient(request, which, labels):
    view = Clicker(nbt.show_graph(*request.getfixturevalue(which), labels=labels))
    for layer in view.model.layers.numbered[1:]:
        shows = ("values", "gradients")[layer.number % 2]
        details = view.ask(selected=layer.number, opened=layer.parent.number, shows=shows)
        if not layer.output.several:
            assert "Value" in details.pane("details"), layer.name
            assert ("rms" in details.pane("details")) == layer.output.flows, layer.name


def test_the_numbers_are_those_of_the_chosen_sample_and_class_even_after_training(classifier):
    model, x = classifier
    view = Clicker(nbt.show_graph(model, x, labels=CLASSES))
    features, weight = model.features(x).numpy(), model.head.weight.numpy().copy()
    shares = nn.softmax(model(x)).numpy()[3]
    view.ask(sample=3)
    for parameter in model.parameters():
        parameter[...] = 0
    reading, last = view.reading(sample=3, chosen=1), view.layer("blocks.2").output
    np.testing.assert_allclose(reading.value(last), features[3], rtol=1e-5)
    np.testing.assert_allclose(reading.gradient(last)[:, 0, 0], weight[1] / 36, rtol=1e-5)
    expected = np.maximum(np.einsum("c,chw", weight[1] / 36, features[3]), 0)
    assert reading.last_map is last
    np.testing.assert_allclose(grad_cam(features[3], reading.gradient(last)), expected, atol=1e-7)
    np.testing.assert_array_equal(reading.gradient(view.layer("head.bias").output), [0, 1, 0])
    assert f"bee {shares[1]:.1%}" in view.ask(chosen=1).pane("outcome")
    assert view.reply["aim"] == "the score for “bee”"
    assert "ant" not in view.ask(wanted="CO").pane("outcome")


def test_the_saliency_of_a_head_that_does_not_pool_is_where_that_head_looks(
    classifier, monkeypatch
):
    assert "Grad-CAM" in Clicker(nbt.show_graph(*classifier, labels=CLASSES)).pane("outcome")
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.Flatten(), nn.Linear(4, 3))
    model[0].weight[...] = 1
    model[2].weight[...] = nbt.tensor([[-3.0, -3, 9, -4], [-9, 0, 0, 0], [-9, 0, 0, 0]])
    drawn, photo = [], pictures.photo
    monkeypatch.setattr(pictures, "photo", lambda *args: drawn.extend(args[2:]) or photo(*args))
    view = Clicker(nbt.show_graph(model, nbt.ones((1, 1, 2, 2)), labels=CLASSES))
    assert "gradient × value" in view.pane("outcome")
    assert drawn[-1].tolist() == [[0, 0], [9, 0]]  # Grad-CAM would be empty


def test_blocks_stack_and_search_and_keys_open_them(classifier):
    view = Clicker(nbt.show_graph(*classifier, labels=CLASSES))
    assert "blocks 3 blocks" in view.pane("model")
    column = view.pane("model")
    assert view.find("blocks.1.conv").pane("details").startswith("blocks.1.conv Conv2d")
    assert "Feature maps" in view.pane("details") and "blocks.1" in view.pane("block")
    assert view.pane("model") == column
    assert view.model.layers.links(view.layer("blocks.1")) == [(-1, 0), (0, 1), (-1, 2), (1, 2)]
    assert view.ask(key="down").pane("details").startswith("blocks.1.act")
    assert view.ask(key="out").pane("details").startswith("blocks.1 Residual")
    assert view.ask(key="in").pane("details").startswith("blocks.1.conv")
    assert "0 found" in view.ask(search="nothing", key="find").pane("outline")


def test_heads_have_their_weights_and_tokens_and_a_label_stays_text(speaker):
    model, ids = speaker
    shown = nbt.show_graph(model, ids, labels={word: i for i, word in enumerate(WORDS)})
    view, x = Clicker(shown), model.embed(ids)
    weights = model.attn(x, x, x, is_causal=True, average_attn_weights=False)[1].numpy()
    second = " ".join(f"{100 * w:.0f}" for w in weights[1, 1, 1] if w >= 0.1)
    assert f"the 100 dog {second} sat" in view.ask(sample=1, head=1).pane("details")
    assert "Next token" in view.pane("outcome")
    page = shown._repr_mimebundle_()["text/html"]
    assert "&lt;b&gt;" in page and page.count("<b>") + page.count("<b ") == page.count("</b>")
    assert not re.search("<script|<style|<svg", page)


def test_an_embedding_lists_the_nearest_rows(speaker):
    model, ids = speaker
    model.embed.weight[7] = 3 * model.embed.weight[2].detach()
    view = Clicker(nbt.show_graph(model, ids, labels=WORDS)).find("embed").ask(row=2)
    assert "Nearest to “cat”, by cosine dog: 1.00" in view.pane("details")


def test_a_recurrent_layer_shows_every_step_and_no_box_for_its_plumbing():
    view = Clicker(nbt.show_graph(Speaker(), nbt.zeros((1, 130), "int64"), labels=WORDS))
    assert "Values 130 × 6," in view.find("lstm").pane("details")
    lstm = view.model.layers.numbered[view.reply["state"]["selected"]]
    assert [x.name for x in lstm.children] == ["transpose", "linear", "lstm", "transpose"]
    assert sum(x.parameters for x in lstm.children) == lstm.parameters


@pytest.mark.parametrize("context", range(8, 14))
def test_a_line_of_code_is_not_cut_within_a_name(context):
    source = SimpleNamespace(text="return first(second(x)).third(fourth)", start=20, end=21)
    names = set(re.findall(r"[a-z]{2,}", plain(source_html(source, "red", context))))
    assert {"second", "third"} <= names <= {"first", "second", "third", "fourth"}


def test_what_was_not_copied_is_computed_again_with_the_same_random_numbers(monkeypatch):
    layer, x = nn.Linear(30, 30), nbt.ones((4, 30))
    with nbt.record():
        dropped = nn.dropout(layer(x) + nbt.random.normal(0, 1, (4, 30)), 0.5)
        loss = (dropped * dropped).sum()
    loss.backward()
    values, kept = dropped.numpy().copy(), Driver(nbt.show_graph(loss, depth=2))
    monkeypatch.setattr(items, "COPY_BYTES", 0)
    monkeypatch.setattr("nbtensor.display.explorer.snapshot.COPY_BYTES", 0)
    view = Driver(nbt.show_graph(loss, depth=2))
    optim.SGD(layer.parameters(), lr=1).step()
    (item,) = (x for x in view.explorer.snapshot.operations if x.op == "dropout")
    assert item.value._array is None
    np.testing.assert_array_equal(view.explorer.snapshot.replay.value(item.number), values)
    assert [view.card(box) for box in view.boxes] == [kept.card(box) for box in kept.boxes]
    assert [x.side for x in view.walk("backward")] == [x.side for x in kept.walk("backward")]


def test_a_small_model_keeps_the_picture_of_its_operations_and_a_large_one_does_not():
    def shown(width, **options):
        model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
        return nbt.show_graph(model, nbt.ones((1, width)), **options)._explorer.model

    assert shown(400) and not shown(40) and not shown(400, depth=1)


def test_labels_must_fit_and_targets_called_labels_go_to_the_model(classifier):
    with pytest.raises(ValueError, match="got 2 labels, but the model has 3 outputs"):
        nbt.show_graph(*classifier, labels=["a", "b"])
    with pytest.raises(TypeError, match=r"labels is 3\. Pass a list"):
        nbt.show_graph(*classifier, labels=3)
    view = nbt.show_graph(lambda x, labels: x * labels, 2.0, labels=nbt.tensor(4.0))
    assert "value 8" in repr(view)


def test_a_probe_shows_its_labels_and_its_replacements(classifier):
    def only_cow(scores):
        return scores * 0 + nbt.tensor([0.0, 0.0, 99.0])

    inside = nbt.probe(*classifier, labels=CLASSES, replace={"head": only_cow})
    assert "the score for “cow”" in inside._repr_mimebundle_()["text/html"]


def test_the_batch_is_found_when_the_steps_come_first_and_the_result_is_a_dict():
    class Reader(nn.Module):
        def __init__(self):
            self.embed, self.gru, self.head = nn.Embedding(8, 4), nn.GRU(4, 5), nn.Linear(5, 8)

        def forward(self, ids):
            scores = self.head(self.gru(self.embed(ids))[0])
            return {"scores": scores, "best": scores.argmax(-1)}

    model, ids = Reader(), nbt.tensor([[1, 1], [2, 7], [3, 4]])
    reading = Clicker(nbt.show_graph(model, ids, labels=WORDS)).reading(sample=1)
    assert reading.batch == 2 and reading.tokens == ["the", "dog", "on"]
    np.testing.assert_allclose(reading.scores, model(ids)["scores"][-1, 1].numpy(), rtol=1e-5)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", ["gru", "attention"])
def test_the_sample_is_found_when_the_batch_is_as_long_as_the_text(kind, batch_first):
    class Tagger(nn.Module):
        def __init__(self):
            self.embed, self.head = nn.Embedding(8, 4), nn.Linear(4, 3)
            self.gru = nn.GRU(4, 4, batch_first=batch_first)
            self.attention = nn.TransformerEncoderLayer(4, 2, 4, batch_first=batch_first)

        def forward(self, ids):
            mixed = getattr(self, kind)(self.embed(ids))
            return self.head(mixed[0] if kind == "gru" else mixed)

    model, ids = Tagger(), nbt.tensor(np.random.default_rng(0).integers(8, size=(4, 4)))
    view, inside = Clicker(nbt.show_graph(model, ids, labels=CLASSES)), nbt.probe(model, ids)
    reading, axis = view.reading(sample=2), int(not batch_first)
    for path in ("embed", "head"):
        expected = inside[path].value.numpy().take(2, axis)
        np.testing.assert_allclose(reading.value(view.layer(path).output), expected, atol=1e-5)
    np.testing.assert_allclose(reading.scores, expected[-1], atol=1e-5)
    tags = [CLASSES[i] for i in expected.argmax(1)]
    pairs = " ".join(f"{i} {tag}" for i, tag in zip(ids.numpy().take(2, axis), tags, strict=True))
    assert pairs in view.ask(sample=2).pane("outcome")
    assert view.ask(position=1, chosen=BEST).reply["aim"] == f"the score for “{tags[1]}” at step 1"
    for layer in view.model.layers.numbered[1:]:
        assert "Value" in view.ask(selected=layer.number).pane("details"), layer.name


def test_the_labels_pick_the_scores_among_several_results(classifier):
    class Both(Classifier):
        def forward(self, x):
            features = self.features(x).mean((2, 3))
            return {"features": features, "scores": self.head(features)}

    model, x = Both(), classifier[1]
    shares = nn.softmax(model(x)["scores"]).numpy()[0]
    assert f"bee {shares[1]:.1%}" in Clicker(nbt.show_graph(model, x, labels=CLASSES)).pane(
        "outcome"
    )


def test_percentages_are_those_of_the_loss_and_pixels_are_no_classes(classifier):
    model, x = classifier
    with nbt.record(keep=True):
        scores = model(x)
        loss = nn.binary_cross_entropy_with_logits(scores, nbt.ones((5, 3)))
    outcome = Clicker(nbt.show_graph(loss, labels=CLASSES)).pane("outcome")
    assert f"bee {nn.sigmoid(scores).numpy()[0, 1]:.1%}" in outcome
    coder = nn.Sequential(nn.Linear(400, 200), nn.ReLU(), nn.Linear(200, 400), nn.Sigmoid())
    outcome = Clicker(nbt.show_graph(coder, nbt.ones((2, 400)))).pane("outcome")
    assert "Outputs" in outcome and "%" not in outcome


def test_a_probe_draws_no_picture_that_disagrees_with_its_values(speaker):
    model, ids = speaker
    inside = nbt.probe(model, ids, labels=WORDS)
    assert "Next token" in inside._repr_mimebundle_()["text/html"]
    model.head.bias[0] += 1
    bundle = inside._repr_mimebundle_()
    assert list(bundle) == ["text/plain"] and "Call probe again" in bundle["text/plain"]


class Folded(nn.Module):
    """Attention by hand, with the heads folded into the batch and the steps into the rows."""

    def __init__(self, steps_first, causal):
        self.embed, self.head = nn.Embedding(8, 4), nn.Linear(4, 8)
        self.weights, self.steps_first, self.causal = nn.Softmax(-1), steps_first, causal

    def forward(self, ids):
        x = self.embed(ids)
        x = x if self.steps_first else x.transpose(1, 0, 2)
        x = x.reshape(4, 4 * 2, 2).transpose(1, 0, 2)
        mask = np.triu(np.full((4, 4), -np.inf, "float32"), 1) if self.causal else 0
        mixed = self.weights(x @ x.mT + mask) @ x
        return self.head(mixed.transpose(1, 0, 2).reshape(16, 4))


@pytest.mark.parametrize(("steps_first", "causal"), [(True, True), (False, False)])
def test_a_sample_is_found_among_folded_heads_and_steps(steps_first, causal):
    model = Folded(steps_first, causal)
    ids = nbt.tensor(np.random.default_rng(0).integers(8, size=(4, 4)))
    view, inside = Clicker(nbt.show_graph(model, ids, labels=WORDS)), nbt.probe(model, ids)
    reading, (heads,) = view.reading(sample=2, position=1), view.model.layers.whole.attention
    np.testing.assert_allclose(reading.value(heads), inside["weights"].value.numpy()[4:6])
    np.testing.assert_allclose(reading.scores, inside.output.numpy()[1 * 4 + 2])
    text = [WORDS[i] for i in ids.numpy().take(2, int(steps_first))]
    assert reading.attending(heads) == (text, text)
    assert ("Next token" in view.pane("outcome")) == causal


@pytest.mark.parametrize("kind", ["lstm", "loop", "scan", "lengths"])
def test_the_samples_of_a_recurrence_are_never_its_steps(kind):
    class Reader(nn.Module):
        def __init__(self):
            self.lstm, self.cell, self.head = nn.LSTM(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            if kind == "loop":
                return self.head(reduce(lambda h, row: nbt.tanh(self.cell(h + row)), x))
            if kind == "scan":
                return self.head(nbt.scan(lambda h, row: (nbt.tanh(h + row),) * 2, x[0], x)[0])
            states, (last, _) = self.lstm(x)
            return self.head(last[0] if kind == "lstm" else states[[2, 0, 1], nbt.arange(3)])

    model, x = Reader(), nbt.random.normal(shape=(3, 3, 3))
    view = Clicker(nbt.show_graph(model, x, labels=CLASSES))
    reading = view.reading(sample=1)
    np.testing.assert_array_equal(reading.value(view.model.layers.inputs[0]), x.numpy()[:, 1])
    np.testing.assert_allclose(reading.scores, model(x).numpy()[1], atol=1e-6)


def test_one_sequence_has_no_samples_and_a_second_text_has_its_own_tokens():
    class Translator(nn.Module):
        def __init__(self):
            self.embed, self.attn = nn.Embedding(8, 4), nn.MultiheadAttention(4, 2)

        def forward(self, source, target):
            memory = self.embed(source)
            return self.attn(self.embed(target), memory, memory)[0]

    source, target = nbt.tensor([[1, 5], [2, 7]]), nbt.tensor([[3, 4], [4, 6]])
    view = Clicker(nbt.show_graph(Translator(), source, target, labels=WORDS))
    (heads,) = view.model.layers.whole.attention
    assert view.reading(sample=1).attending(heads) == (["on", "mat"], ["a", "dog"])
    alone = Clicker(nbt.show_graph(nn.LSTM(3, 3), nbt.ones((5, 3)), labels=CLASSES))
    assert alone.reply["batch"] == 0


def test_channels_that_come_last_are_no_feature_maps_and_a_mean_is_of_all_samples():
    def moved(x):
        return x.transpose(0, 2, 3, 1)

    parts = nn.Conv2d(3, 3, 1), moved, nn.Linear(3, 3), lambda x: x - x.mean(0).tanh()
    view = Clicker(nbt.show_graph(nn.Sequential(*parts), nbt.ones((3, 3, 3, 3)), labels=CLASSES))
    assert "Feature maps" in view.find("Conv2d").pane("details")
    assert "Feature maps" not in view.find("Linear").pane("details")
    assert "all samples" in view.find("tanh").pane("details")


def test_a_pixel_has_its_classes_and_its_own_saliency():
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Upsample(scale_factor=1.0), nn.Tanh())
    x = nbt.random.normal(shape=(3, 1, 3, 3))
    view = Clicker(nbt.show_graph(model, x, labels=CLASSES))
    reading = view.reading(sample=1, position=2, chosen=0)
    np.testing.assert_allclose(reading.scores, model(x).numpy()[1, :, 0, 2], atol=1e-6)
    reached = reading.gradient(view.model.layers.inputs[0])[0] != 0
    assert reached.tolist() == [[False, True, True], [False, True, True], [False] * 3]
    assert view.ask(position=2, chosen=0).reply["aim"] == "the score for “ant” at (0, 2)"
    assert "Saliency Output 0, 2" in view.pane("outcome")


def test_files_show_the_layers(classifier):
    view = nbt.show_graph(*classifier, labels=CLASSES)
    for text in (view.svg(), view.dot()):
        assert "3 blocks" in text and "blocks.0" in text and "conv2d" not in text
    assert view.png().startswith(b"\x89PNG")
    held = archive(view._explorer)
    names = {held["texts"][int(reply["name"])] for reply in held["layers"]}
    assert {"stem", "blocks.2.conv", "head.weight"} <= names


def test_one_value_among_many_zeros_is_not_lost():
    gradient = np.zeros(2**21, "float32")
    gradient[5] = 3
    shown = unescape(plain(details._spread(gradient, gradient)))
    assert ">99.9% are 0" in shown and "−3" in shown and "1.43e−6 ± 0.00207" in shown
    assert "25.0% are 0" in pictures.histogram(np.arange(100.0) % 4)


def test_a_thumbnail_keeps_a_head_that_looks_one_token_back():
    assert pictures.heat(np.eye(72, k=-1), 1, 24, 24) != pictures.heat(
        np.zeros((72, 72)), 1, 24, 24
    )


def test_a_long_attention_opens_on_the_step_that_is_explained(speaker):
    view = Clicker(nbt.show_graph(speaker[0], nbt.arange(30)[None] % 8, labels=WORDS))
    assert "19–30 of 30" in view.pane("details")
    assert "13–24 of 30" in view.ask(page=-1).pane("details")
    assert "1–12 of 30" in view.ask(page=0, position=3).pane("details")


def test_a_layer_with_two_results_says_that_it_shows_one():
    class Both(nn.Module):
        def __init__(self):
            self.mean, self.spread = nn.Linear(4, 3), nn.Linear(4, 3)

        def forward(self, x):
            return self.mean(x), self.spread(x)

    class Sum(nn.Module):
        def __init__(self):
            self.both = Both()

        def forward(self, x):
            return nbt.add(*self.both(x))

    view = Clicker(nbt.show_graph(Sum(), nbt.ones((2, 4)), labels=CLASSES))
    assert "one of 2 results" in view.find("both").pane("details")
    assert "results" not in view.find("both.mean").pane("details")
