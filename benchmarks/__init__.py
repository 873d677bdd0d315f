"""Speed workloads, their runner, and studies of accuracy."""
