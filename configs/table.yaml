# Trains on your own table with the CCL paper's recipe (its appendix B.4).
# Set data.path, data.sensitive and data.label.
data: {source: table}
views: {noise: 0.25}
model: {encoder: mlp, width: 100, depth: 3, projector_hidden: 64, projector_dim: 32}
loss: {temperature: 0.25}
train: {epochs: 100, batch_size: 256, optimizer: adam, lr: 1e-3, weight_decay: 0.01, log_every: 100, checkpoint_every: 5000}
eval: {probe: linear}
