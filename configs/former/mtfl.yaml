# MTFL's faces on a frozen ResNet-50, in two clusters that should follow gender and not glasses.
# Far neighbours, heavy noise and a high temperature keep only the coarsest structure.
method: cluster
data: {source: mtfl, purpose: cluster, sensitive: glasses, label: gender, image_size: 224}
views: {neighbours: 100, noise: 4}
model: {backbone: resnet50.a1_in1k, encoder: mlp, width: 64, depth: 1, projector_hidden: 64, projector_dim: 16}
loss: {temperature: 4}
cluster: {k: 2, sinkhorn_weight: 5}
train: {epochs: 10, batch_size: 256, lr: 1e-3, schedule: cosine, log_every: 20}
