# A CelebA subset of some 5,000 images in about five minutes on two cores.
extends: utkface-small
data: {source: celeba, sensitive: Male, label: [Attractive, Wavy_Hair, Smiling]}
train: {epochs: 80}
