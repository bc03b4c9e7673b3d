"""What others have published. We quote it, and have not rebuilt their baselines."""

from typing import NamedTuple


class Claim(NamedTuple):
    """The published figures for one task. Each method's are written as accuracy % / dp / eo."""

    study: str
    task: str | None
    simclr: str
    ccl: str
    baselines: str


# Ma et al. (2022), Tables 5 and 6. They took the baselines from the baselines' own papers.
CCL_PAPER = [
    Claim("adult", None, "83.1 / .210 / .410", "85.4 / .110 / .070", "LAFTR 84.0 / .163 / .030; FNF 80.0 / .110 / -"),
    Claim("compas", None, "71.2 / .103 / .227", "71.0 / .080 / .132", "DTM 66.0 / - / .200; FNF 65.0 / .240 / -"),
    Claim(
        "german",
        None,
        "72.5 / .250 / .382",
        "74.3 / .083 / .128",
        "LCIFR 73.1 / .102 / .080; FairMixRep 71.8 / .089 / -",
    ),
    Claim("crime", None, "82.1 / .502 / .530", "82.6 / .211 / .224", "LCIFR 84.4 / .443 / .314; FNF 82.5 / .540 / -"),
    Claim(
        "law-school", None, "83.6 / .086 / .212", "84.8 / .051 / .153", "LCIFR 84.4 / .110 / .180; FNF 84.6 / .050 / -"
    ),
    Claim("utkface", None, "78.0 / .335 / .421", "78.5 / .191 / .156", "AD 74.7 / - / .204; MFD 74.7 / - / .178"),
    Claim(
        "celeba", "Attractive", "81.7 / .277 / .212", "82.1 / .202 / .101", "MFD 80.2 / - / .050; FNF 79.4 / - / .238"
    ),
    Claim("celeba", "Wavy_Hair", "67.7 / .403 / .355", "67.7 / .202 / .189", "FFVAE 61.0 / - / .211"),
    Claim("celeba", "Smiling", "89.3 / .102 / .142", "89.7 / .086 / .060", "Morales et al. 88.4 / - / .060"),
]

BEST_CLUSTERING = {
    "mnist-usps": "96.7 / 91.8",
    "reverse-mnist": "88.4 / 86.4",
    "office31": "71.4 / 72.3, on larger images",
    "mtfl": "72.8 / 20.2, on a larger sample",
}
"""The best published ACC and NMI, in per cent."""
