"""The model on a changing set of columns, and what adding or removing a group would do to it."""
