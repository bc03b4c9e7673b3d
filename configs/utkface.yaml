# UTKFace with the paper's settings (appendix B.5). For all five races, set data.sensitive=race.
extends: celeba
data: {source: utkface, sensitive: white, label: age>=35}
