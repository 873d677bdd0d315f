import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.feature_selection import RFE
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV

from jaxsel import AnytimeRegressor, plot
from tests.fitted import BINARY, MIXED, REAL, X, fitted

pytestmark = pytest.mark.xdist_group("fitted")


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def labelled(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


@pytest.mark.exhaustive
def test_score_against_cost(ax):
    names = ("AnytimeClassifier", "ETANAClassifier", "SparseBoostClassifier")
    models = {name: fitted(name) for name in names}
    assert plot.score_against_cost(models, X, BINARY, ax=ax) is ax
    for name, model in models.items():
        assert labelled(ax)[name][-1, 1] == model.score(X, BINARY)
    assert labelled(ax)[names[0]][:, 0].tolist() == models[names[0]].cumulative_cost_.tolist()
    with pytest.raises(ValueError, match="all regressors or all classifiers"):
        plot.score_against_cost(models | {"other": fitted("FoBaRegressor")}, X, REAL, ax=ax)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["AnytimeRegressor", "FoBaRegressor", "SparseBoostRegressor"])
def test_coefficient_path_passes_through_the_model(ax, name):
    curve = labelled(plot.coefficient_path(fitted(name), ax=ax))["a"][:, 1]
    assert curve[0] == 0 and np.abs(curve - fitted(name).coef_[0]).min() < 1e-2


@pytest.mark.exhaustive
def test_foba_history(ax):
    model = fitted("FoBaRegressor")
    plot.foba_history(model, ax=ax)
    assert sum(len(dots.get_offsets()) for dots in ax.collections) == len(model.history_)


@pytest.mark.exhaustive
def test_criterion_path(ax):
    for name in ("FoBaRegressor", "SparseBoostRegressor"):
        line = plot.criterion_path(fitted(name), ax=ax).lines[-1]
        assert line.get_markevery() == [np.argmin(line.get_ydata())]


@pytest.mark.slow
def test_term_effects(ax):
    model = fitted("SparseBoostRegressor")
    x, effect = plot.term_effects(model, X, term="a", ax=ax).lines[0].get_data()
    np.testing.assert_allclose(np.diff(effect) / np.diff(x), model.coef_[0])
    assert {"a", "c"} <= set(labelled(plot.term_effects(model, X, ax=ax)))
    plot.term_effects(fitted("SparseBoostRegressor-thin_plate"), X, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "c")


@pytest.mark.slow
def test_stopping_regions_answer_at_the_corners(ax):
    two = plot.stopping_regions(fitted("ETANAClassifier"), ax=ax).images[0].get_array()
    assert (two[0, 0], two[150, 0], two[-1, 0]) == (1, 0, 2) and two[:, -1].all()
    three = plot.stopping_regions(fitted("ETANAClassifier-points"), ax=ax).images[1].get_array()
    assert (three[0, 0], three[0, -1], three[-1, 150]) == (1, 2, 3)


@pytest.mark.exhaustive
def test_features_read_counts_every_row(ax):
    plot.features_read(fitted("ETANAClassifier-points"), MIXED, ax=ax)
    assert sum(bar.get_height() for bar in ax.patches) == 60


@pytest.mark.exhaustive
def test_model_selection(ax):
    curve = plot.cross_validation(fitted("PathCV"), ax=ax).lines[0].get_ydata()
    np.testing.assert_allclose(curve, fitted("PathCV").losses_.mean(axis=0))
    plot.selection_frequencies(fitted("StabilitySelection"), ax=ax)
    assert ax.patches[0].get_width() == fitted("StabilitySelection").frequency_.max()


def test_searches_and_other_selectors_are_drawn_too(ax):
    search = GridSearchCV(AnytimeRegressor(criterion=None), {"ridge": [0.0]}, cv=2).fit(X, REAL)
    peer = RFE(LinearRegression(), n_features_to_select=2).fit(X, REAL)
    lines = labelled(plot.score_against_cost({"search": search, "peer": peer}, X, REAL, ax=ax))
    assert len(lines["search"]) == 6 and lines["peer"].tolist() == [[2, peer.score(X, REAL)]]


@pytest.mark.exhaustive
def test_terms_and_targets_by_number(ax):
    model = fitted("SparseBoostRegressor-knots")
    assert plot.term_effects(
        model, X.to_numpy(), term=(np.int64(0), np.int64(2)), ax=ax
    ).collections
    with pytest.raises(IndexError):
        plot.coefficient_path(fitted("FoBaClassifier"), target=7, ax=ax)


@pytest.mark.exhaustive
def test_the_wrong_family_is_named(ax):
    with pytest.raises(TypeError, match="needs a FoBa estimator"):
        plot.foba_history(fitted("AnytimeRegressor"), ax=ax)
