# MNIST and its negative, clustered by digit and not by polarity. No view inverts an image.
extends: mnist-usps
data: {source: reverse-mnist}
cluster: {pair_groups: true}
train: {epochs: 3}
