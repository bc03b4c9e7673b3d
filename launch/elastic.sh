#!/bin/bash
# One run on nodes that come and go. Activate the environment, and start the same command on each node, at any time:
#   HEAD=node1 launch/elastic.sh celeba out=/shared/runs/celeba train.checkpoint_every=200
# HEAD is the one node that must stay. `out` must be on a disk that all nodes share, and each may have its own cache.
# Whenever a node is lost or joins, all ranks start again from the last checkpoint, with the same batches.
# NODES is the least and the most nodes. torchrun's other options can be set as PET_ variables, such as PET_LOCAL_ADDR.
set -euo pipefail

# With torchrun's own store, restarted ranks may read the addresses that their last attempt left there.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

exec python -m torch.distributed.run \
  --nnodes="${NODES:-1:2}" \
  --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
  --max-restarts="${RESTARTS:-10}" \
  --rdzv-backend=c10d \
  --rdzv-endpoint="${HEAD:?Set HEAD to the name of the node that stays}" \
  --rdzv-id=ccl \
  -m ccl_dist.train "$@"
