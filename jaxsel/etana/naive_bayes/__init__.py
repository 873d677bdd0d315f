"""Fitting the paper's model, whose features are independent given the class."""
