data: {path: people.csv, sensitive: sex, label: repaid, bins: 2, val_fraction: 0.3}
method: hide
hide: {dim: 4}
eval: {max_dp: 0.9, confidence: 0.6, report: false}
model: {width: 4, depth: 2, projector_hidden: 4, projector_dim: 4}
train: {epochs: 3, batch_size: 64, threads: 1, device: cpu, precision: fp32}
