"""A run in its folder and on its ranks, and sweeps of many runs."""
