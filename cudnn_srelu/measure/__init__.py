"""Workloads, and the timing and checking of them: what `check`, `tune` and `bench` do."""
