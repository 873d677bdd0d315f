"""Fitting the kernel model, a belief over stored training rows."""
