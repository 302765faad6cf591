"""What `run.save` writes. tests/browser/test_everyday_moments.py opens such a file."""

import base64
import gc
import gzip
import json
import pickle
import re
import weakref

import numpy as np
import pytest
from display.markup import Markup
from notebook_cell import Cell

import nbtensor as nbt
from nbtensor import nn, optim

X = np.linspace(-1, 1, 40, dtype="float32")[:, None]


def fit(scale=1, lr=0.01, **settings):
    nbt.random.seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = optim.SGD(model.parameters(), lr=lr)
    settings = {"steps": 48, "compile": False, **settings}
    return nbt.fit(model, (scale * X, X), loss=nn.mse_loss, optimizer=optimizer, **settings)


def saved(run, folder):
    """The latest frame, and the archive."""
    run.save(path := folder / "run.html")
    packed = re.search('data-archive="([^"]*)"', path.read_text("utf-8"))[1]
    archive = json.loads(gzip.decompress(base64.b64decode(packed)))
    return Markup("".join(archive["texts"][n] for n in archive["frames"][0][1])), archive


def test_a_run_that_was_not_shown_is_saved_with_its_values_layers_and_findings(tmp_path):
    run = fit(scale=500, live=False)
    frame, archive = saved(run, tmp_path)
    name, gaps, values = archive["curves"][0]
    assert np.frombuffer(base64.b64decode(values)).tolist() == run.history[name]
    assert np.frombuffer(base64.b64decode(gaps)).cumsum().tolist() == list(range(1, 49))
    assert run.findings[0].title in frame.words and archive["sliders"]["layers"]


def test_a_copy_of_a_diverged_run_is_saved(tmp_path):
    run = fit(lr=1e6, live=False)
    assert run.fault in saved(pickle.loads(pickle.dumps(run)), tmp_path)[0].words


def test_a_run_that_is_going_is_saved_as_it_stands_with_nothing_to_steer(monkeypatch, tmp_path):
    Cell(monkeypatch)
    run = fit(scale=500, steps=10**6, background=True)
    try:
        run.step(30, wait=True)
        frame, _ = saved(run, tmp_path)
    finally:
        run.stop(wait=True)
    assert "Paused when this picture was drawn" in frame.text
    controls = {attributes.get("data-do") for _, attributes in frame.elements}
    assert controls - {None, "layers", "copy"} == {"replay", "zoom", "log", "smoothing"}


def test_what_is_kept_for_saving_does_not_keep_the_run(monkeypatch):
    Cell(monkeypatch)
    run = weakref.ref(fit(steps=2))
    gc.collect()
    assert run() is None


def test_another_ending_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'model.safetensors' does not.*run.predictor.save"):
        fit(steps=1, live=False).save(tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())
