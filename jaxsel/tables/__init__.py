"""The user's table as numbers: columns, levels, gaps, wild values, curves, groups and prices.

It imports neither JAX nor scikit-learn, and needs SciPy only to learn a table or for sparse rows.
"""
