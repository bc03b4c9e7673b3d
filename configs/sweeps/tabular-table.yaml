# The paper's table of tabular results (its Table 2), with the baselines that it lacks.
grid:
  config: [adult, compas, crime, german, law-school]
  method: [simclr, ccl, supervised, random, raw]
seeds: 5
slurm: {cpus_per_task: 2, memory: 4G, time: 30}
