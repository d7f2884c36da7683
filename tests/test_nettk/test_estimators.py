"""The estimators, by scikit-learn's own checks and in its own tools."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine, make_multilabel_classification
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import nettk as nt
import solvers
from nettk import estimators
from nettk.estimators import Classifier, Regressor

WINE, KINDS = load_wine(return_X_y=True)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
@pytest.mark.filterwarnings("ignore:Skipping check")
def test_scikit_learns_own_checks(kind):
    results = check_estimator(kind(), on_fail=None)
    assert len(results) > 50
    assert {x["check_name"]: x["exception"] for x in results if x["status"] == "failed"} == {}


def test_a_fit_does_not_depend_on_the_fits_before_it():
    estimators._planned.cache_clear()
    first = Classifier().fit(WINE, KINDS)
    expected = first.predict_proba(WINE)
    Classifier(epochs=7).fit(WINE[::2], KINDS[::-2])
    for estimator in (first, Classifier().fit(WINE, KINDS), Classifier(estimators.HIDDEN).fit(WINE, KINDS)):
        np.testing.assert_array_equal(estimator.predict_proba(WINE), expected)


def test_a_search_on_two_processes_and_its_pickle():
    names, hidden = np.array(["red", "white", "rosé"])[KINDS], [nt.Dense(8), nt.Tanh()]
    grid = {"classifier__solver": [solvers.SGD(1e-7), solvers.Adam(0.03)]}
    search = GridSearchCV(make_pipeline(StandardScaler(), Classifier(hidden)), grid, cv=2, n_jobs=2)
    search = pickle.loads(pickle.dumps(search.fit(WINE, names)))
    assert search.best_index_ == 1 and search.score(WINE, names) > 0.98
    assert not hidden[0].params


def test_the_net_takes_raw_data_and_answers_in_its_units(tmp_path):
    x, y = load_diabetes(return_X_y=True, scaled=False)
    x[:, 0] += 1.7e9  # like a date in seconds
    (fitted := Regressor().fit(x, y)).net_.save(tmp_path / "net.h5")
    np.testing.assert_array_equal(nt.load(tmp_path / "net.h5")(x)[:, 0], fitted.predict(x))
    assert cross_val_score(fitted, x, y).mean() > cross_val_score(Ridge(), x, y).mean() - 0.05


def test_a_small_noisy_table_gets_the_decay_that_its_many_passes_need():
    x, y = load_diabetes(return_X_y=True)
    ours = np.mean([cross_val_score(Regressor(random_state=seed), x, y) for seed in range(4)])
    assert ours > cross_val_score(Ridge(0.01), x, y).mean() - 0.015


def test_several_labels_for_each_sample():
    x, y = make_multilabel_classification(200, n_classes=3, random_state=0)
    assert (Classifier().fit(x, y).predict(x) == y).mean() > 0.9


TABLE = np.random.default_rng(0).normal(50, 10, (120, 3))
GAP = TABLE[:, 0] - TABLE[:, 1]


def test_a_skip_from_the_input_is_standardised_in_prediction_too():
    fitted = Regressor([nt.Dense(8), nt.ReLU(), nt.Concat([[], [nt.From("input")]])]).fit(TABLE, GAP)
    assert fitted.score(TABLE, GAP) > 0.9
    np.testing.assert_array_equal(fitted.predict(csr_array(TABLE)), fitted.predict(TABLE))


@pytest.mark.parametrize("x, y, weight", [(1e-50, 1, 1), (1, 1e-50, 1), (1e40, 1e40, 1), (1, 1, 1e-50)])
def test_the_units_do_not_matter(x, y, weight):
    weights = weight * np.linspace(0, 1, len(GAP))
    spoilt = np.where(weights > 0, GAP, 1e30)
    assert Regressor().fit(TABLE * x, spoilt * y, weights).score(TABLE * x, GAP * y) > 0.95


def test_a_constant_target_and_sparse_targets():
    y = np.c_[GAP, np.full(len(GAP), 0.001)]
    assert Regressor().fit(TABLE, csr_array(y), 2).predict(TABLE)[:, 1] == pytest.approx(y[:, 1])


def test_lbfgs_finds_the_least_squares_fit():
    y = GAP + np.sin(TABLE[:, 2])
    found = Regressor([], solvers.LBFGS()).fit(TABLE, y).predict(TABLE)
    np.testing.assert_allclose(found, Ridge(1e-9).fit(TABLE, y).predict(TABLE), atol=0.02)


@pytest.mark.parametrize("layer", [nt.Embedding(3, 4), nt.Dense(4, lazy=True)], ids=repr)
def test_layers_that_need_the_input_as_it_is(layer):
    x = TABLE.astype(int) % 3
    assert Classifier([layer], solvers.Adam(0.1)).fit(x, x[:, 0] > 0).score(x, x[:, 0] > 0) == 1


def test_the_final_net_is_wired_as_the_trained_one():
    skip = nt.Concat([[], [nt.From("normalize2")]])
    layers = [nt.Normalize(0, 2), nt.Tanh(), nt.Normalize(1, 3), nt.Dense(4), skip]
    net = Classifier(layers).fit(WINE, KINDS).net_
    second = (np.tanh((WINE - WINE.mean(0)) / WINE.std(0) / 2) - 1) / 3
    np.testing.assert_allclose(net(WINE, layer="concat1")[:, 4:], second, atol=1e-6)


def test_the_order_of_equal_rows_with_unequal_weights_makes_no_difference():
    x, y, weights = np.tile(WINE, (2, 1)), np.tile(KINDS, 2), np.random.default_rng(0).random(2 * len(WINE))
    first, second = (Classifier().fit(x[::k], y[::k], weights[::k]).predict_proba(WINE) for k in (1, -1))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", ["head", "input"])
def test_the_estimators_own_names_are_explained(name):
    with pytest.raises(ValueError, match=f"its own layer called '{name}'"):
        Regressor([nt.Dense(3, name=name)]).fit(WINE, KINDS)


def test_a_search_can_vary_the_solvers_options():
    given = solvers.Adam(0.5, eps=1e-6)
    search = GridSearchCV(Classifier(solver=given), {"solver__lr": [1e-9, 1e-2]}, cv=3).fit(WINE, KINDS)
    assert search.best_estimator_.solver == solvers.Adam(1e-2, eps=1e-6) and given.lr == 0.5
    with pytest.raises(TypeError, match="the solver, to be given lr, must be a Solver, not None"):
        Classifier().set_params(solver__lr=0.1)


def test_a_clone_keeps_a_layer_that_is_used_twice_as_one():
    tied = nt.Dense(4)
    first, _, second = clone(Classifier([tied, nt.ReLU(), tied])).layers
    assert first is second and first is not tied


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_a_bad_index_is_named_by_the_users_own_row(kind):
    x = np.random.default_rng(0).integers(5, size=(40, 3))
    x[7, 1] = 9
    with pytest.raises(ValueError, match="in row 7 "):
        kind([nt.Embedding(5, 4)]).fit(x, np.arange(40) % 2)
    kind([nt.Embedding(5, 4)], epochs=1).fit(x, np.arange(40) % 2, sample_weight=np.arange(40) != 7)


def test_trained_layers_are_not_thrown_away_in_silence():
    with pytest.warns(UserWarning, match="their weights and any freezing are not used"):
        Classifier(nt.Net([nt.Dense(4)], 13).layers, epochs=1).fit(WINE, KINDS)


def test_the_fitted_net_knows_the_frames_columns():
    x = load_wine(as_frame=True).data
    with pytest.warns(UserWarning, match="x has 'proline' where the net was trained on 'alcohol'"):
        Classifier(epochs=1).fit(x, KINDS).net_.predict(x[x.columns[::-1]])


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_layers_that_end_in_a_sequence_are_told_how_to_end(kind):
    layers, y = [nt.Reshape((3, 1)), nt.GRU(2)], GAP > 0
    with pytest.raises(ValueError, match=r"end in a sequence.*shape \(3, [12]\).*Flatten"):
        kind(layers).fit(TABLE, y)
    for end in nt.Flatten(), nt.GlobalAvgPool(), nt.Take(-1):
        assert kind([*layers, end], epochs=1, device="numpy").fit(TABLE, y).predict(TABLE).shape == y.shape
