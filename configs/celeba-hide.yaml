# CelebA, in an embedding that hides sex. The transport does nearly all of that, since sex is easy to guess, so the
# embedding can be wide and the training short.
extends: images-hide
data: {source: celeba, sensitive: Male, label: [Attractive, Wavy_Hair, Smiling]}
hide: {dim: 64}
train: {epochs: 60, lr: 5e-4}
