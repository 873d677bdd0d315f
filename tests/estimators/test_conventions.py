"""What jaxsel assumes of scikit-learn's insides still holds."""

import sklearn

from jaxsel import AnytimeRegressor
from jaxsel.storage import layouts
from tests.fitted import REAL, X


def test_settings_live_where_a_fit_keeps_them():
    model = AnytimeRegressor()
    plain = set(vars(model))
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_output(transform="pandas").set_fit_request(sample_weight=True)
        added = set(vars(model)) - plain
        assert added == {layouts.OUTPUT_SETTING, layouts.PIPELINE_SETTINGS[0]}
        model.fit(X, REAL)
        assert model.get_metadata_routing().consumes("fit", ["sample_weight"]) == {"sample_weight"}
    assert model.transform(X).columns.tolist() == model.get_feature_names_out().tolist()
