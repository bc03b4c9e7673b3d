# The CCL paper's Figure 3, on Adult. It varies the temperature at a noise of 0.25, and the noise at a temperature of
# 0.25.
config: adult
points:
  - {loss.temperature: 0.001}
  - {loss.temperature: 0.01}
  - {loss.temperature: 0.1}
  - {loss.temperature: 0.25}
  - {loss.temperature: 0.5}
  - {loss.temperature: 1}
  - {views.noise: 0.001}
  - {views.noise: 0.1}
  - {views.noise: 0.5}
  - {views.noise: 0.75}
  - {views.noise: 1}
  - {views.noise: 2}
seeds: 3
slurm: {cpus_per_task: 2, memory: 4G, time: 30}
