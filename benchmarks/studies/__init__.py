"""Each module prints the tables behind a section of the docs."""
