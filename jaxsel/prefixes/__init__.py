"""A scikit-learn estimator of the user's own, fitted on each prefix of an order of features."""
