#!/bin/bash
# SimCLR and CCL over five seeds, one GPU each. `ccl sweep` does this for any grid, and keeps track.
#   ccl pack utkface
#   sbatch launch/array.sbatch utkface
#   ccl report runs/utkface
#SBATCH --job-name=ccl
#SBATCH --array=0-9%4         # ten runs, four at a time
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=USR2@120     # two minutes before the limit, the run saves and requeues itself
#SBATCH --requeue
#SBATCH --open-mode=append    # a requeued job keeps its log

methods=(simclr ccl)
# srun hands the warning signal on to the run; without it, only this shell would be there to get it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m ccl_dist.train "$@" \
  method="${methods[SLURM_ARRAY_TASK_ID % 2]}" seed=$((SLURM_ARRAY_TASK_ID / 2))
