"""Training runs, with their folders, ranks and checkpoints; the commands that use a stored run; and sweeps of runs."""
