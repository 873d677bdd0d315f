"""Minimisers of smooth convex functions. They know nothing of losses or of selection."""
