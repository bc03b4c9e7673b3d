# Your own table, with the recipe that moves the gaps. Set data.path, data.sensitive and data.label.
# Add a budget, such as eval.max_dp=0.05, to choose how far.
method: ccl-align
data: {bins: 8, val_fraction: 0.25}
views: {noise: 0.1}
model: {encoder: mlp, width: 128, depth: 2, projector_hidden: 64, projector_dim: 32}
loss: {temperature: 0.25, reconstruction: 1}
train: {epochs: 20, batch_size: 256, lr: 3e-3, weight_decay: 1e-6, schedule: cosine}
eval: {budget_rows: train+val}
