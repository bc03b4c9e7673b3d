# The ablation of the clustering appendix. Each term is switched off in turn, and compared with Li et al.'s
# regulariser and with two baselines.
set: {data.purpose: cluster}
grid:
  config: [mnist-usps, reverse-mnist, office31, mtfl]
points:
  - {method: cluster}
  - {method: cluster, cluster.contrastive_weight: 0}
  - {method: cluster, cluster.sinkhorn_weight: 0}
  - {method: cluster, cluster.regulariser_weight: 0}
  - {method: cluster, cluster.regulariser: kl}
  - {method: simclr} # followed by k-means
  - {method: raw} # k-means on the pixels, or on the backbone's features
seeds: 3
slurm: {cpus_per_task: 2, memory: 8G, time: 60}
