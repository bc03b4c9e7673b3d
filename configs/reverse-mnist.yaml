# Clusters MNIST's digits and their negatives by digit, and not by polarity.
# No view inverts an image, since that would hand the method its answer.
extends: mnist-usps
data: {source: reverse-mnist}
views: {erase: 0.5}
train: {epochs: 6}
cluster: {start: 0.8, self_labelling: 3, pair_groups: true, sinkhorn_weight: 3}
