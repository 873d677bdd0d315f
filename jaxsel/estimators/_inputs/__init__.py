"""Reading an estimator's training data, whole or in chunks, by scikit-learn's conventions."""
