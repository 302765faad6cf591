"""The estimators, by scikit-learn's own checks and in its tools."""

import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

import nbtensor as nbt
from nbtensor import nn
from nbtensor.estimators import Classifier, Regressor

QUICK = {"hidden_layer_sizes": 8, "epochs": 30, "lr": 0.05}


@parametrize_with_checks([Classifier(**QUICK), Regressor(**QUICK)])
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


def test_with_no_arguments_they_learn_from_unscaled_data():
    X, y = load_wine(return_X_y=True, as_frame=True)
    labels = np.array(["a", "b", "c"])[y]
    assert cross_val_score(Classifier(random_state=0), X, labels, cv=2).mean() > 0.9
    X, y = load_diabetes(return_X_y=True, scaled=False)
    assert Regressor(random_state=0).fit(X[:350], y[:350]).score(X[350:], y[350:]) > 0.35


def test_a_search_over_a_pipeline():
    pipeline = make_pipeline(PolynomialFeatures(1), Classifier(epochs=20, random_state=0))
    search = GridSearchCV(pipeline, {"classifier__lr": [1e-7, 0.02]}, cv=2)
    assert search.fit(*load_wine(return_X_y=True)).best_params_ == {"classifier__lr": 0.02}


@pytest.mark.parametrize("module", [nn.Linear(13, 3), nn.Linear, lambda: nn.Linear(13, 3)])
def test_a_users_module_is_made_or_copied_for_each_fit(module):
    X, y = load_wine(return_X_y=True)
    estimator = Classifier(module, epochs=40, lr=0.05, random_state=0)
    first = estimator.fit(X, y).predict_proba(X)
    assert estimator.score(X, y) > 0.95
    np.testing.assert_array_equal(estimator.fit(X, y).predict_proba(X), first)


def test_the_process_keeps_its_random_numbers():
    nbt.random.seed(1)
    wanted = nbt.random.normal(0, 1, 3).tolist()
    nbt.random.seed(1)
    Classifier(**QUICK).fit(*load_wine(return_X_y=True))
    assert nbt.random.normal(0, 1, 3).tolist() == wanted


def test_a_wrong_last_layer_and_divergence_are_errors():
    X, y = load_wine(return_X_y=True)
    with pytest.raises(nbt.ShapeError, match=r"shape \(5,\) for a row.*need \(3,\)"):
        Classifier(nn.Linear(13, 5)).fit(X, y)
    with pytest.raises(ValueError, match="diverged"):
        Regressor(optimizer=nbt.optim.SGD, lr=1e6, epochs=50).fit(X, y)
