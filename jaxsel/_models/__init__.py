"""Fitted models and price lists, whose arithmetic is written once for NumPy and for JAX.

Kernels call it on traced arrays and `jaxsel.serving` on NumPy's, so nothing here imports JAX.
"""
