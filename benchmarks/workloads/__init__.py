"""One module a family, each with a list of ``WORKLOADS``."""
