"""Solving for when to stop: on a grid, at simulated beliefs, by thresholds or by a sweep."""
