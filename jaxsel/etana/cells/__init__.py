"""Fitting the belief over cells of training rows."""
