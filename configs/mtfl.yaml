# MTFL's faces on a frozen ResNet-50, in two clusters that should follow gender and not glasses.
extends: office31
data: {source: mtfl, sensitive: glasses, label: gender}
cluster: {k: 2}
