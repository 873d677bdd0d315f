"""Candidates, and the rule by which evidence and prices turn their gains into a choice."""
