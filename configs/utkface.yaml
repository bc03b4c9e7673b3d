# UTKFace with the CCL paper's settings (its appendix B.5). The groups are white faces and all others.
# For all five races, set data.sensitive=race.
extends: celeba
data: {source: utkface, sensitive: white, label: age>=35}
