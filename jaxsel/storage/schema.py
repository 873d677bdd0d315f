"""Today's stored format: every class that a file may ask for, and every field that it holds.

Stored names never change within a version. To rename a class or a field in the code, change only
its side of this table. Anything else needs the next version, and a step in `upgrades`.
Classes are named by where they are in the package, so that only those in use are imported.
"""

from jaxsel.storage.layouts import EstimatorLayout, Layout, LossLayout, SplitterLayout

VERSION = 3

_ANYTIME = """
    path_ order_ cumulative_cost_ coef_ intercept_
    budget=_budget budgeted=_budgeted prices=_prices link=_link baseline=_baseline
"""
_FOBA = """
    path_ order_ coef_ intercept_ budgeted=_budgeted prices=_prices link=_link baseline=_baseline
"""
_BOOSTING = """
    path_ best_step_ method_ criterion_ criterion_path_ df_path_ coef_ intercept_
    step=_step last_step=_last_step
"""
_ETANA = "policy_ order_ cumulative_cost_ prices=_prices"
_CELLS = "slots likelihood mass prior bandwidth calibration"
_SPLITTERS = """
    GroupKFold GroupShuffleSplit KFold LeaveOneGroupOut LeaveOneOut LeavePGroupsOut LeavePOut
    PredefinedSplit RepeatedKFold RepeatedStratifiedKFold ShuffleSplit StratifiedGroupKFold
    StratifiedKFold StratifiedShuffleSplit TimeSeriesSplit
"""

CLASSES: dict[str, Layout] = {
    "AnytimeRegressor": EstimatorLayout(
        "AnytimeRegressor", "anytime:AnytimeRegressionPredictor", _ANYTIME
    ),
    "AnytimeClassifier": EstimatorLayout(
        "AnytimeClassifier", "anytime:AnytimeClassPredictor", _ANYTIME
    ),
    "FoBaRegressor": EstimatorLayout("FoBaRegressor", "linear:FoBaRegressionPredictor", _FOBA),
    "FoBaClassifier": EstimatorLayout("FoBaClassifier", "linear:FoBaClassPredictor", _FOBA),
    "FoBaCRF": EstimatorLayout("FoBaCRF", "chain:ChainPredictor", "path_ coef_ transitions_"),
    "FoBaCovariance": EstimatorLayout(
        "FoBaCovariance", "graph:GraphPredictor", "path_ precision_ covariance_ location_ edges_"
    ),
    "SparseBoostRegressor": EstimatorLayout(
        "SparseBoostRegressor", "boosted:BoostedPredictor", _BOOSTING
    ),
    "SparseBoostClassifier": EstimatorLayout(
        "SparseBoostClassifier", "boosted:BoostedClassPredictor", f"{_BOOSTING} links=_links"
    ),
    "ETANAClassifier": EstimatorLayout(
        "ETANAClassifier", "policy:PolicyPredictor", f"{_ETANA} solver_ model_losses_"
    ),
    "FETANAClassifier": EstimatorLayout("FETANAClassifier", "policy:PolicyPredictor", _ETANA),
    "PathCV": EstimatorLayout(
        "PathCV",
        "predictor:Predictor",
        """points_ losses_ scores_ costs_ best_index_ best_params_ best_estimator_
        budgeted=_budgeted""",
    ),
    "StabilitySelection": EstimatorLayout(
        "StabilitySelection",
        "predictor:Selected",
        "frequency_ false_selection_bound_ threshold_ budgeted=_budgeted",
    ),
    "SampleSplitting": EstimatorLayout(
        "SampleSplitting",
        "coefficients:IntervalPredictor",
        "estimator_ selection_rows_ estimates=_estimates link=_link budgeted=_budgeted",
    ),
    **{name: SplitterLayout(name) for name in _SPLITTERS.split()},
    "Table": Layout(
        "tables.table:Table",
        "encoding features classes coded curves dropped_rows signs is_survival",
    ),
    "Limits": Layout("tables.limits:Limits", "bounds centre counts"),
    "Curves": Layout("tables.curves:Curves", "widths quantiles fill slopes noise"),
    "Encoding": Layout(
        "tables.encoding:Encoding",
        """n_columns names numbers dtype levels pooled stepped declared weightless ignored
        takes_gaps fill flagged limits""",
    ),
    "Features": Layout(
        "tables.features:Features",
        "labels of_column members always exclude column_names n_listed grouped",
    ),
    "Prices": Layout("_models.prices:Prices", "costs needs setup_costs"),
    "anytime.Path": Layout(
        "anytime:Path",
        """order n_steps status cumulative_cost loss forced columns n_columns coef=prefixes centre
        level=centred_intercept n_features family criterion has_offset""",
    ),
    "foba.Path": Layout(
        "foba:Path",
        """params support value size order status n_steps actions moved values loss criterion
        models chosen family criteria has_offset""",
    ),
    "boosting.Path": Layout(
        "boosting:Path",
        """order n_steps best_step status df rss criterion sparse terms slots increments
        level=centred_intercept always always_coef n_features binary""",
    ),
    "boosting.Lines": Layout("_models.terms:Lines", "columns centre"),
    "boosting.Surfaces": Layout(
        "_models.terms:Surfaces", "columns centre inverse_radius knots nodes places"
    ),
    "boosting.Steps": Layout("_models.terms:Steps", "columns cut left_share"),
    "boosting.Links": Layout("_models.boosted:Links", "steps matrices is_logistic"),
    "boosting.Linear": Layout("boosting:Linear"),
    "boosting.Spline": Layout("boosting:Spline", "df n_knots"),
    "boosting.ThinPlate": Layout("boosting:ThinPlate", "df n_knots"),
    "boosting.Stump": Layout("boosting:Stump", "max_bins"),
    "etana.Policy": Layout("etana:Policy", "plan rule status depth losses"),
    "etana.Plan": Layout(
        "_models.etana.plan:Plan",
        """order scores columns costs model misclassification cost_scale step opens first_stage
        n_columns price_list is_learnt""",
    ),
    "etana.NaiveBayes": Layout(
        "_models.etana.naive_bayes:NaiveBayes", "edges likelihood missing prior missing_by_class"
    ),
    "etana.Cells": Layout("_models.etana.cells:Cells", _CELLS),
    "etana.RowCells": Layout("_models.etana.stored_rows:RowCells", f"{_CELLS} stored"),
    "etana.Slots": Layout("_models.etana.cells:Slots", "edges of_bin"),
    "etana.RiskRule": Layout("_models.etana.rules:RiskRule", "thresholds"),
    "etana.CellRule": Layout("_models.etana.adaptive:CellRule", "thresholds"),
    "etana.RowRule": Layout("_models.etana.stored_rows:RowRule", "thresholds"),
    "etana.GridRule": Layout("_models.etana.rules:GridRule", "table value resolution"),
    "etana.PointRule": Layout("_models.etana.rules:PointRule", "functions=alpha_vectors"),
    "etana.AdaptiveRule": Layout(
        "_models.etana.adaptive:AdaptiveRule",
        "noise=conditional_entropy max_features may_have_groups",
    ),
    "etana.ThresholdRule": Layout("_models.etana.rules:ThresholdRule", "theta"),
    "anytime.Factor": Layout("_models.paths:Factor", "inverse solved"),
    "foba.Subsets": Layout(
        "_models.paths:Subsets", "kept ridges gram correlation inverse_scale centre free capacity"
    ),
    "Baseline": Layout("_models.survival:Baseline", "times log_hazard horizon"),
    "Estimates": Layout(
        "_models.estimates:Estimates", "coef centre scale sandwich_root model_root unseen df"
    ),
    "losses.Model": Layout("_models.linear:Model", "columns coef centre free"),
}


def layout_of(name: str) -> Layout:
    """Return the layout of a stored name. A built-in loss needs no row: its fields are stored."""
    family, _, loss = name.partition(".")
    return LossLayout(loss) if family == "losses" and name not in CLASSES else CLASSES[name]


def name_of(kind: type) -> str | None:
    """Return the stored name of a class, or None if no file can hold one."""
    rows = CLASSES | {f"losses.{kind.__name__}": layout_of(f"losses.{kind.__name__}")}
    return next((name for name, layout in rows.items() if layout.describes(kind)), None)
