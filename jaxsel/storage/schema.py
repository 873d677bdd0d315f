"""Today's stored format: every class that a file may ask for, and every field that it holds.

Stored names never change within a version. To rename a class or a field in the code, change only
its side of this table. Anything else needs the next version, and a step in `upgrades`.
"""

from sklearn import model_selection

import jaxsel
from jaxsel import anytime, boosting, etana, foba, losses
from jaxsel._models.prices import Prices
from jaxsel.boosting.linear import Lines
from jaxsel.boosting.smoothers import Surfaces
from jaxsel.boosting.stumps import Steps
from jaxsel.estimators._inputs.curves import Curves
from jaxsel.estimators._inputs.encoding import Encoding
from jaxsel.estimators._inputs.features import Features
from jaxsel.estimators._inputs.limits import Limits
from jaxsel.estimators._inputs.table import Table
from jaxsel.etana.models.kernel import KernelModel
from jaxsel.etana.models.naive_bayes import NaiveBayes
from jaxsel.etana.models.slots import Slots
from jaxsel.etana.ordering.adaptive import AdaptiveRule
from jaxsel.etana.ordering.kernel_adaptive import KernelAdaptiveRule
from jaxsel.etana.plan import Plan
from jaxsel.etana.stopping.grid import GridRule
from jaxsel.etana.stopping.point_based import PointRule
from jaxsel.etana.stopping.solvers import EitherRule
from jaxsel.etana.stopping.sweep import RiskRule
from jaxsel.etana.stopping.thresholds import ThresholdRule
from jaxsel.losses.objective import Model
from jaxsel.storage.layouts import EstimatorLayout, Layout, SplitterLayout

VERSION = 3

_ANYTIME = """
    path_ order_ cumulative_cost_ coef_ intercept_
    budget=_budget budgeted=_budgeted prices=_prices
"""
_FOBA = "path_ order_ coef_ intercept_ budgeted=_budgeted prices=_prices"
_BOOSTING = """
    path_ best_step_ method_ criterion_ criterion_path_ df_path_ coef_ intercept_ step=_step
"""
_ETANA = "policy_ order_ cumulative_cost_ prices=_prices"
_SPLITTERS = """
    GroupKFold GroupShuffleSplit KFold LeaveOneGroupOut LeaveOneOut LeavePGroupsOut LeavePOut
    PredefinedSplit RepeatedKFold RepeatedStratifiedKFold ShuffleSplit StratifiedGroupKFold
    StratifiedKFold StratifiedShuffleSplit TimeSeriesSplit
"""

CLASSES: dict[str, Layout] = {
    "AnytimeRegressor": EstimatorLayout(jaxsel.AnytimeRegressor, _ANYTIME),
    "AnytimeClassifier": EstimatorLayout(jaxsel.AnytimeClassifier, _ANYTIME),
    "FoBaRegressor": EstimatorLayout(jaxsel.FoBaRegressor, _FOBA),
    "FoBaClassifier": EstimatorLayout(jaxsel.FoBaClassifier, _FOBA),
    "FoBaCRF": EstimatorLayout(jaxsel.FoBaCRF, "path_ coef_ transitions_"),
    "FoBaCovariance": EstimatorLayout(
        jaxsel.FoBaCovariance, "path_ precision_ covariance_ location_ edges_"
    ),
    "SparseBoostRegressor": EstimatorLayout(jaxsel.SparseBoostRegressor, _BOOSTING),
    "SparseBoostClassifier": EstimatorLayout(
        jaxsel.SparseBoostClassifier,
        f"{_BOOSTING} link_steps=_link_steps link_matrices=_link_matrices",
    ),
    "ETANAClassifier": EstimatorLayout(jaxsel.ETANAClassifier, f"{_ETANA} solver_ model_losses_"),
    "FETANAClassifier": EstimatorLayout(jaxsel.FETANAClassifier, _ETANA),
    "PathCV": EstimatorLayout(
        jaxsel.PathCV,
        """points_ losses_ scores_ costs_ best_index_ best_params_ best_estimator_
        budgeted=_budgeted""",
    ),
    "StabilitySelection": EstimatorLayout(
        jaxsel.StabilitySelection, "frequency_ false_selection_bound_ threshold_ budgeted=_budgeted"
    ),
    **{name: SplitterLayout(getattr(model_selection, name)) for name in _SPLITTERS.split()},
    "Table": Layout(Table, "encoding features classes coded curves dropped_rows"),
    "Limits": Layout(Limits, "bounds centre counts"),
    "Curves": Layout(Curves, "widths quantiles fill slopes noise"),
    "Encoding": Layout(
        Encoding,
        "n_columns names numbers dtype levels pooled ignored takes_gaps fill flagged limits",
    ),
    "Features": Layout(
        Features, "labels of_column members always exclude column_names n_listed grouped"
    ),
    "Prices": Layout(Prices, "costs needs setup_costs"),
    "anytime.Path": Layout(
        anytime.Path,
        """order n_steps status cumulative_cost loss forced columns n_columns coef centre
        level=centred_intercept n_features family""",
    ),
    "foba.Path": Layout(
        foba.Path,
        """params support value size order status n_steps actions moved values loss criterion
        models chosen family""",
    ),
    "boosting.Path": Layout(
        boosting.Path,
        """order n_steps best_step status df rss criterion sparse terms slots increments
        level=centred_intercept always always_coef n_features binary""",
    ),
    "boosting.Lines": Layout(Lines, "columns centre"),
    "boosting.Surfaces": Layout(Surfaces, "columns centre inverse_radius knots nodes places"),
    "boosting.Steps": Layout(Steps, "columns cut left_share"),
    "boosting.Linear": Layout(boosting.Linear),
    "boosting.Spline": Layout(boosting.Spline, "df n_knots"),
    "boosting.ThinPlate": Layout(boosting.ThinPlate, "df n_knots"),
    "boosting.Stump": Layout(boosting.Stump, "max_bins"),
    "etana.Policy": Layout(etana.Policy, "plan rule status depth"),
    "etana.Plan": Layout(
        Plan,
        """order scores columns costs model misclassification cost_scale step opens first_stage
        n_columns price_list""",
    ),
    "etana.NaiveBayes": Layout(NaiveBayes, "edges likelihood missing prior missing_by_class"),
    "etana.KernelModel": Layout(
        KernelModel, "slots log_kernels stored labels weights prior copies"
    ),
    "etana.Slots": Layout(Slots, "edges of_bin"),
    "etana.RiskRule": Layout(RiskRule, "thresholds"),
    "etana.KernelAdaptiveRule": Layout(KernelAdaptiveRule, "thresholds"),
    "etana.GridRule": Layout(GridRule, "table value resolution"),
    "etana.PointRule": Layout(PointRule, "functions=alpha_vectors"),
    "etana.EitherRule": Layout(EitherRule, "on_grid grid points"),
    "etana.AdaptiveRule": Layout(AdaptiveRule, "noise=conditional_entropy max_features"),
    "etana.ThresholdRule": Layout(ThresholdRule, "theta"),
    "losses.Model": Layout(Model, "columns coef centre free"),
    "losses.Squared": Layout(losses.Squared),
    "losses.Logistic": Layout(losses.Logistic),
    "losses.Multinomial": Layout(losses.Multinomial, "n_classes"),
    "losses.Poisson": Layout(losses.Poisson),
    "losses.LogDet": Layout(losses.LogDet),
    "losses.ChainCRF": Layout(losses.ChainCRF, "n_labels select"),
}
NAMES = {layout.kind: name for name, layout in CLASSES.items()}
