# CelebA, in an embedding that hides sex.
extends: images-hide
data: {source: celeba, sensitive: Male, label: [Attractive, Wavy_Hair, Smiling]}
