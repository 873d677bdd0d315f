"""The scikit-learn layer: it reads the user's data, calls a kernel and unpacks the result."""
