# UTKFace, turned into an embedding that hides race.
extends: images-hide
data: {source: utkface, sensitive: white, label: age>=35}
