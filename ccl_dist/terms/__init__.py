"""Terms: modules from one step's tensors to a scalar. An objective is a weighted sum of them."""

from ccl_dist.terms.step import Setup, Step, Term

__all__ = ["Setup", "Step", "Term"]
