# Turns your own table into an embedding that hides the attribute.
# Set data.path and data.sensitive. With data.label, the embedding is also scored on that task.
method: hide
data: {source: table, bins: 8}
views: {noise: 0.03}
model: {encoder: residual, width: 128, depth: 2}
hide: {dim: auto, codes: auto}
train: {epochs: null, batch_size: 512, optimizer: adamw, lr: 3e-3, weight_decay: 0.01, schedule: cosine}
eval: {probe: auto}
