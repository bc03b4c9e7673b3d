# The CCL paper's results on images (its Tables 3 and 4). Each point trains a ResNet-50 for 100 epochs.
grid:
  config: [celeba, utkface]
  method: [simclr, ccl, supervised, random]
seeds: 3
slurm: {gpus_per_node: 4, cpus_per_task: 8, memory: 64G, time: "4:00:00"}
