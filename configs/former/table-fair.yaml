# Your own table, with the recipe for a fairness budget. Set data.path, data.sensitive, data.label and a budget, such
# as eval.max_dp=0.05. Without a budget, set loss.reconstruction=0 loss.align_weight=25, or the gaps will hardly move.
method: ccl-align
data: {bins: 8, val_fraction: 0.25}
views: {noise: 0.1}
model: {encoder: mlp, width: 128, depth: 2, projector_hidden: 64, projector_dim: 32}
loss: {temperature: 0.25, reconstruction: 1}
train: {epochs: 20, batch_size: 256, lr: 3e-3, weight_decay: 1e-6, schedule: cosine}
