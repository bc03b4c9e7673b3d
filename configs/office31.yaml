# Clusters Office-31's Amazon and webcam photographs by object, and not by source.
# It works on a frozen ResNet-50's features.
method: cluster
data: {source: office31, purpose: cluster, sensitive: domain, label: object, image_size: 224}
views: {neighbours: 15, noise: 0.1}
model: {backbone: resnet50.a1_in1k, encoder: mlp, width: 256, depth: 1, projector_hidden: 256, projector_dim: 32}
loss: {temperature: 0.35, align_weight: 3}
cluster: {k: 31, start: 0.5, regulariser_weight: 1, align: true}
train: {epochs: 12, batch_size: 256, lr: 5e-4, schedule: cosine, log_every: 20}
