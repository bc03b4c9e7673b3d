"""Signs that an embedding has collapsed. One that has looks perfectly fair."""

import numpy as np
from numpy.typing import NDArray


def spread(x: NDArray[np.floating]) -> float:
    """How far the rows of x [n, d] lie from their mean, relative to their length: 0 if all are equal, 1 at most."""
    x = x.astype(np.float64)
    return float(np.sqrt(x.var(axis=0).sum() / max((x**2).sum(axis=1).mean(), 1e-300)))


def effective_rank(x: NDArray[np.floating]) -> float:
    """How many directions x [n, d] really uses: the perplexity of its centred singular values."""
    if not spread(x) > 1e-7:
        return 0.0
    values = np.linalg.svd(x - x.mean(axis=0), compute_uv=False)
    share = (values / values.sum()).clip(1e-30)
    return float(np.exp(-(share * np.log(share)).sum()))
