data: {path: people.csv, sensitive: sex, label: repaid, bins: 2, val_fraction: 0.3}
method: cluster
cluster: {k: 2, self_labelling: 1}
eval: {report: false}
model: {width: 4, depth: 2, projector_hidden: 4, projector_dim: 4}
train: {epochs: 3, batch_size: 64, threads: 1, device: cpu, precision: fp32}
