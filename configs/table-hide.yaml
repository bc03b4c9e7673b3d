# An embedding of your own table that hides the attribute. Set data.path and data.sensitive; data.label scores it.
method: hide
data: {source: table}
views: {noise: 0.03}
model: {encoder: mlp, width: 128, depth: 3}
hide: {dim: 12}
train: {epochs: null, batch_size: 1024, optimizer: adamw, lr: 3e-3, weight_decay: 0.01, schedule: cosine}
eval: {probe: auto}
