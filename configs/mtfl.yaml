# MTFL's faces on a frozen ResNet-50, in two clusters that should follow gender and not glasses.
# A narrow projector and a high temperature keep only the coarsest structure.
extends: office31
data: {source: mtfl, sensitive: glasses, label: gender}
views: {neighbours: 100, noise: 2}
model: {width: 64, projector_hidden: 64, projector_dim: 2}
loss: {temperature: 4}
cluster: {k: 2, align: false}
