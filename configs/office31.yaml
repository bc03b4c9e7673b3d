# Office-31's Amazon and webcam photographs on a frozen ResNet-50, clustered by object and not by source.
method: cluster
data: {source: office31, purpose: cluster, sensitive: domain, label: object, image_size: 160}
views: {neighbours: 20, noise: 0.3}
model: {backbone: resnet50.a1_in1k, encoder: mlp, width: 256, depth: 1, projector_hidden: 256, projector_dim: 64}
loss: {temperature: 0.5, align_weight: 3}
cluster: {k: 31, align: true}
train: {epochs: 10, batch_size: 256, lr: 1e-3, schedule: cosine, log_every: 20}
