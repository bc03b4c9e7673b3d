# The CCL paper's results on tables (its Table 2), together with the baselines that the paper lacks.
grid:
  config: [adult, compas, crime, german, law-school]
  method: [simclr, ccl, supervised, random, raw]
seeds: 5
slurm: {cpus_per_task: 2, memory: 4G, time: 30}
