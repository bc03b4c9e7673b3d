"""The term that makes the groups' embeddings alike."""

import torch
from torch import Tensor

from ccl_dist.core.fields import Distance, Natural
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.methods.term import Setup, Step, Term
from ccl_dist.nn.alignment import draw_frequencies, fourier_mmd, mmd, on_sphere, sinkhorn


class Alignment(Term):
    """The mean distance between each two groups' distributions of encoder outputs."""

    uses_projector = False
    frequencies: Tensor

    def __init__(self, setup: Setup, distance: Distance, exact_rows: Natural = 512) -> None:
        """The MMD of a batch of more than `exact_rows` is estimated from random features.

        At that size those cost less than the MMD's pairs, and no row needs to be gathered.
        """
        super().__init__()
        setup.require_mixed_batches("Alignment")
        self.distance = mmd if distance == "mmd" else sinkhorn
        self.seed = setup.config.seed
        self.is_estimated = distance == "mmd" and setup.config.train.batch_size > exact_rows
        dim = setup.dim if self.is_estimated else 0  # an exact distance needs no frequencies
        # This is no buffer, since DDP would send a buffer at every step.
        self.frequencies = torch.from_numpy(draw_frequencies(dim, generator(self.seed, Stream.KERNEL)))

    def forward(self, step: Step) -> Tensor:
        """Return this rank's share of the distance, times the number of ranks, since DDP averages over them."""
        # A row's two views are not independent samples, so each view is a batch of its own.
        counts = step.batch.counts
        x = on_sphere(step.own_features, counts, fixed_centre=self.is_estimated)
        if self.is_estimated:
            # Flipping the signs of random axes gives fresh frequencies at no cost, so the encoder cannot dodge them.
            signs = generator(self.seed, Stream.KERNEL, step.batch.step).choice([-1.0, 1.0], x.shape[-1])
            self.frequencies = self.frequencies.to(x.device, non_blocking=True)
            share = fourier_mmd(x * step.send(signs).to(x), step.host_groups, self.frequencies, counts=counts).mean()
        else:
            share = self.distance(x, step.host_groups, counts=counts).mean()
        step.record_sum("contrast/alignment", share)
        return share * step.ranks
