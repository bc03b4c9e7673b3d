"""Many runs: comparisons, grids, SLURM jobs and their status."""
