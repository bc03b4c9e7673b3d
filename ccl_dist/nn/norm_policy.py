"""Where BatchNorm takes its statistics: from the whole batch, or from fixed groups. Neither depends on the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ccl_dist.core.config import TrainConfig
from ccl_dist.nn import distributed
from ccl_dist.nn.batch_norm import global_statistics, training_layers
from ccl_dist.nn.norm_groups import GROUPS, MIN_VIEWS, GroupBatchNorm, group_numbers, route_of
from ccl_dist.nn.recompute import training_pass

USUAL_ROWS = 64
LEAST_ROWS = GROUPS * MIN_VIEWS
RANKS_OF_A_NODE = 8
FEW_LAYERS = 10


@dataclass(frozen=True)
class NormPolicy:
    """The choice for one run."""

    batch_size: int
    rows: int | None
    """About how many rows form a block of groups. None stands for the whole batch."""
    layers: int
    """How many BatchNorm layers train."""
    views: int
    is_for_chunks: bool = False
    """Whether groups were chosen only because the encoder sees a chunk at a time."""

    @classmethod
    def choose(cls, train: TrainConfig, encoder: nn.Module, projector: nn.Module | None, views: int) -> "NormPolicy":
        in_encoder = len(training_layers(encoder))
        layers = in_encoder + (len(training_layers(projector)) if projector else 0)
        is_for_chunks = bool(train.chunk_size and in_encoder and not train.norm_rows)
        return cls(train.batch_size, USUAL_ROWS if is_for_chunks else train.norm_rows, layers, views, is_for_chunks)

    def blocks(self, n: int) -> list[int] | None:
        """The sizes of the blocks in a batch of `n` rows.

        A batch that falls short has as many as a full one, which the ranks then share out alike, until they get small.
        """
        if not self.rows or n < 2:
            return None
        count = max(1, round(self.batch_size / self.rows))
        while count > 1 and n < count * self.rows / 2:
            count //= 2
        return distributed.shares(n, count)

    def rank_shares(self, n: int, ranks: int) -> list[int]:
        """How many of a batch's `n` rows each rank loads: whole blocks, if every rank can get as many."""
        blocks = self.blocks(n)
        if not blocks or len(blocks) % ranks:
            return distributed.shares(n, ranks)
        each = len(blocks) // ranks
        return [sum(blocks[start : start + each]) for start in range(0, len(blocks), each)]

    def busy_ranks(self, n: int) -> int:
        """The most ranks among which a batch of `n` rows can be shared, with work for each."""
        blocks = self.blocks(n)
        return min(n, int(group_numbers(blocks, self.views).max()) + 1) if blocks and self.layers else n

    def for_batch(self, counts: Sequence[int]) -> "WholeBatchNorm | GroupBatchNorm":
        """What runs the networks of a step, in which the ranks hold `counts` rows."""
        if blocks := self.blocks(sum(counts)):
            return GroupBatchNorm(blocks, counts, distributed.local_rows(list(counts)), self.views)
        return WholeBatchNorm(counts)

    def describe(self, ranks: int) -> str:
        """The policy in words, followed by any `advice`. It is empty if there is nothing to say."""
        return " ".join(filter(None, [self._statistics(), self.advice(ranks)]))

    def advice(self, ranks: int) -> str | None:
        """Where the batch or the policy does not suit so many ranks, the settings that do."""
        suited = f"train.batch_size={(self.rows or USUAL_ROWS) * ranks}"
        if (busy := self.busy_ranks(self.batch_size)) < ranks:
            return f"A batch has work for only {busy} of the {ranks} ranks. Use fewer, or set {suited}."
        if not self.rows and ranks > RANKS_OF_A_NODE and self.layers > FEW_LAYERS:
            return (
                f"BatchNorm over the whole batch takes {2 * self.layers} collectives a step, which are slow across "
                f"nodes. On {ranks} ranks, "
                f"{self._whole_blocks(ranks) or f'train.norm_rows={USUAL_ROWS} with {suited}'} takes none."
            )
        if self.rows and self.layers and self._trades_views(ranks):
            remedy = " or ".join(filter(None, [suited, self._whole_blocks(ranks)]))
            return f"The {ranks} ranks cannot each hold whole blocks, so they trade views. {remedy} avoids that."
        return None

    def _statistics(self) -> str | None:
        if not self.layers:
            return None
        if not (blocks := self.blocks(self.batch_size)):
            return "BatchNorm takes its statistics from the whole batch."
        size = self.views * self.batch_size / (group_numbers(blocks, self.views).max() + 1)
        reason = ", since a chunk cannot see the whole batch" if self.is_for_chunks else ""
        return f"BatchNorm takes its statistics from groups of {size:.0f} views, in {len(blocks)} block(s){reason}."

    def _trades_views(self, ranks: int) -> bool:
        blocks, counts = self.blocks(self.batch_size) or [], self.rank_shares(self.batch_size, ranks)
        return route_of(tuple(blocks), tuple(counts), 0, self.views).leaving is not None

    def _whole_blocks(self, ranks: int) -> str | None:
        """The setting under which each rank holds one block of this batch, if that is large enough."""
        rows = self.batch_size // ranks
        is_suited = rows >= LEAST_ROWS and round(self.batch_size / rows) == ranks
        return f"train.norm_rows={rows}" if is_suited else None


@dataclass(frozen=True)
class WholeBatchNorm:
    """Runs the networks of one step so that BatchNorm takes its statistics from the whole batch."""

    counts: Sequence[int]

    def apply(self, network: nn.Module, x: Tensor) -> Tensor:
        """The network's output for x [views * local rows, ...]."""
        with training_pass(global_statistics(self.counts)):
            return network(x)

    def finish(self) -> None:
        """Nothing is left to do, since each layer has moved its own running statistics."""
