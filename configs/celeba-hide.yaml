# CelebA's faces, turned into an embedding that hides sex.
# Sex is easy to guess, so the `transport` encoder, which moves each group onto the pooled distribution, does nearly
# all of the hiding. The embedding can therefore be wide, and the training short.
extends: images-hide
data: {source: celeba, sensitive: Male, label: [Attractive, Wavy_Hair, Smiling]}
hide: {dim: 64}
train: {epochs: 60, lr: 5e-4}
