# Trains an encoder that narrows the gaps on your own table, without labels.
# Set data.path, data.sensitive and data.label.
# Under a limit such as eval.max_dp=0.05, method=raw trains nothing and is about as accurate.
method: ccl-align
data: {bins: 8, val_fraction: 0.25}
views: {noise: 0.1}
model: {encoder: mlp, width: 128, depth: 2, projector_hidden: 64, projector_dim: 32}
loss: {temperature: 0.25, align_weight: 25}
train: {epochs: 20, batch_size: 256, lr: 3e-3, weight_decay: 1e-6, schedule: cosine}
