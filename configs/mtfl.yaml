# Puts the faces of the MTFL dataset into two clusters that should follow gender and not glasses.
# It works on a frozen ResNet-50's features. The high temperature keeps only their coarsest structure.
method: cluster
data: {source: mtfl, purpose: cluster, sensitive: glasses, label: gender, image_size: 224, options: {share_of_women: 0.346}}
views: {neighbours: 15, noise: 0.5}
model: {backbone: resnet50.a1_in1k, encoder: mlp, width: 64, depth: 1, projector_hidden: 64, projector_dim: 16}
loss: {temperature: 4}
cluster: {k: 2}
train: {epochs: 30, batch_size: 256, lr: 1e-3, schedule: cosine, log_every: 20}
