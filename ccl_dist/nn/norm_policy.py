"""Where BatchNorm takes its statistics: from the whole batch, or from fixed groups. Neither depends on the ranks.

As in norm_groups.py, a "block" is a stretch of a batch's rows, and a "group" is a set of a block's views that share
statistics. A "chunk" is the rows that are encoded at a time under `train.chunk_size`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ccl_dist.core.config import TrainConfig
from ccl_dist.nn import distributed
from ccl_dist.nn.batch_norm import global_statistics, training_layers
from ccl_dist.nn.norm_groups import GROUPS, MIN_VIEWS, GroupBatchNorm, group_numbers, route_of
from ccl_dist.nn.recompute import training_pass

USUAL_ROWS = 64  # of a block
LEAST_ROWS = GROUPS * MIN_VIEWS  # of a block
RANKS_OF_A_NODE = 8
FEW_LAYERS = 10  # of BatchNorm, whose collectives are not worth any advice


@dataclass(frozen=True)
class NormPolicy:
    """One run's choice of where BatchNorm takes its statistics."""

    batch_size: int
    rows: int | None
    """About how many rows form a block of groups. None stands for the whole batch."""
    layers: int
    """How many BatchNorm layers train."""
    views: int
    """How many views of each row are encoded."""
    is_for_chunks: bool = False
    """Whether groups were chosen only because the encoder sees a chunk at a time."""

    @classmethod
    def choose(cls, train: TrainConfig, encoder: nn.Module, projector: nn.Module | None, views: int) -> "NormPolicy":
        """Follow `train.norm_rows`. Without it, take groups only if an encoder with BatchNorm goes in chunks."""
        in_encoder = len(training_layers(encoder))
        layers = in_encoder + (len(training_layers(projector)) if projector else 0)
        is_for_chunks = bool(train.chunk_size and in_encoder and not train.norm_rows)
        rows = USUAL_ROWS if is_for_chunks else train.norm_rows
        return cls(train.batch_size, rows=rows, layers=layers, views=views, is_for_chunks=is_for_chunks)

    def blocks(self, n: int) -> list[int] | None:
        """Return the sizes of the blocks in a batch of `n` rows, or None if BatchNorm takes the whole batch.

        A short batch has as many blocks as a full one, so that the ranks share them out alike. Only if the blocks would
        then have under half their rows is their number halved.
        """
        if not self.rows or n < 2:
            return None
        count = max(1, round(self.batch_size / self.rows))
        while count > 1 and n < count * self.rows / 2:
            count //= 2
        return distributed.shares(n, count)

    def rank_shares(self, n: int, ranks: int) -> list[int]:
        """Return how many of a batch's `n` rows each rank loads: whole blocks, if every rank can get as many."""
        blocks = self.blocks(n)
        if not blocks or len(blocks) % ranks:
            return distributed.shares(n, ranks)
        per_rank = len(blocks) // ranks
        return [sum(blocks[start : start + per_rank]) for start in range(0, len(blocks), per_rank)]

    def busy_ranks(self, n: int) -> int:
        """Return the most ranks among which a batch of `n` rows can be shared, with work for each."""
        blocks = self.blocks(n)
        if not blocks or not self.layers:
            return n
        return min(n, self._n_groups(blocks))

    def for_batch(self, counts: Sequence[int]) -> "WholeBatchNorm | GroupBatchNorm":
        """Return the object that runs the networks of a step, in which the ranks hold `counts` rows."""
        blocks = self.blocks(sum(counts))
        if blocks:
            return GroupBatchNorm(blocks, counts, distributed.local_rows(list(counts)), self.views)
        return WholeBatchNorm(counts)

    def describe(self, ranks: int) -> str:
        """Return the policy in words, followed by any `advice`. The text is empty if there is nothing to say."""
        return " ".join(filter(None, [self._statistics(), self.advice(ranks)]))

    def advice(self, ranks: int) -> str | None:
        """Return a message that names better settings, if the batch or the policy does not suit so many ranks."""
        suited_batch = f"train.batch_size={(self.rows or USUAL_ROWS) * ranks}"
        busy = self.busy_ranks(self.batch_size)
        if busy < ranks:
            return f"A batch has work for only {busy} of the {ranks} ranks. Use fewer, or set {suited_batch}."
        if not self.rows and ranks > RANKS_OF_A_NODE and self.layers > FEW_LAYERS:
            remedy = self._whole_blocks(ranks) or f"train.norm_rows={USUAL_ROWS} with {suited_batch}"
            return (
                f"BatchNorm over the whole batch takes {2 * self.layers} collectives a step, which are slow across "
                f"nodes. On {ranks} ranks, {remedy} takes none."
            )
        if self.rows and self.layers and self._trades_views(ranks):
            remedy = " or ".join(filter(None, [suited_batch, self._whole_blocks(ranks)]))
            return f"The {ranks} ranks cannot each hold whole blocks, so they trade views. {remedy} avoids that."
        return None

    def _statistics(self) -> str | None:
        """Return a sentence on where the statistics come from, if any BatchNorm trains."""
        if not self.layers:
            return None
        blocks = self.blocks(self.batch_size)
        if not blocks:
            return "BatchNorm takes its statistics from the whole batch."
        size = self.views * self.batch_size / self._n_groups(blocks)
        reason = ", since a chunk cannot see the whole batch" if self.is_for_chunks else ""
        return f"BatchNorm takes its statistics from groups of {size:.0f} views, in {len(blocks)} block(s){reason}."

    def _n_groups(self, blocks: list[int]) -> int:
        return int(group_numbers(blocks, self.views).max()) + 1

    def _trades_views(self, ranks: int) -> bool:
        """Tell whether any of so many ranks would encode views that another has loaded."""
        blocks = self.blocks(self.batch_size) or []
        counts = self.rank_shares(self.batch_size, ranks)
        return route_of(tuple(blocks), tuple(counts), rank=0, views=self.views).leaving is not None

    def _whole_blocks(self, ranks: int) -> str | None:
        """Return the setting under which each rank holds one block of the batch, if such a block is large enough."""
        rows = self.batch_size // ranks
        is_suited = rows >= LEAST_ROWS and round(self.batch_size / rows) == ranks
        return f"train.norm_rows={rows}" if is_suited else None


@dataclass(frozen=True)
class WholeBatchNorm:
    """Runs the networks of one step so that BatchNorm takes its statistics from the whole batch."""

    counts: Sequence[int]

    def apply(self, network: nn.Module, x: Tensor) -> Tensor:
        """Return the network's output for x [views * local rows, ...]."""
        with training_pass(global_statistics(self.counts)):
            return network(x)

    def finish(self) -> None:
        """Nothing is left to do, since each layer has moved its own running statistics."""
