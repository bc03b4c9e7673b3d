data: {path: people.csv, sensitive: sex, label: repaid, bins: 2, val_fraction: 0.3}
method: ccl-align
eval: {max_dp: 0.2, confidence: null, erase: true, report: false}
model: {width: 4, depth: 2, projector_hidden: 4, projector_dim: 4}
train: {epochs: 3, batch_size: 64, threads: 1, device: cpu, precision: fp32}
