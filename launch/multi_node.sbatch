#!/bin/bash
# One run on several nodes. Activate the environment first. The ranks pack the images, unless `ccl pack` has.
#   sbatch launch/multi_node.sbatch celeba train.batch_size=1024 out=runs/celeba-large
# `out` and the cache must be on a disk that all nodes share.
#SBATCH --job-name=ccl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4   # one task for each GPU
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=USR2@120     # two minutes before the limit, the run saves and requeues itself
#SBATCH --requeue
#SBATCH --open-mode=append    # a requeued job keeps its log

# The tasks find each other by themselves: no launcher, address or port is needed.
# Rank 0 evaluates after the others have left, so srun must wait for it, whatever the site's WaitTime.
srun --kill-on-bad-exit=1 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m ccl_dist.train "$@"
