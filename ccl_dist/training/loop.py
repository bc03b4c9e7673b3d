"""The one training loop. It writes nothing and prints nothing: hooks do that."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise

import torch
from torch import nn

from ccl_dist import distributed
from ccl_dist.config import TrainConfig
from ccl_dist.data.plan import BatchPlan, Stream, generator
from ccl_dist.errors import RunError, Stopped
from ccl_dist.models.batch_norm import global_statistics
from ccl_dist.training.feed import Batch, Feed
from ccl_dist.training.hooks import Hook, Outcome
from ccl_dist.training.optimizers import build_optimizer, learning_rate, scheduled_steps
from ccl_dist.training.runtime import Runtime

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def total_steps(train: TrainConfig, plan: BatchPlan) -> int:
    scheduled = scheduled_steps(train, plan.steps_per_epoch)
    return min(scheduled, train.max_steps or scheduled)


class Trainable(nn.Module):
    """What the loop needs of an objective. `forward(batch, is_logged)` gives this rank's loss, and readings."""

    period_starts: Sequence[float] = (0.0,)
    """The shares of the schedule at which each period of training begins."""
    period = 0
    """The one that training is in, or ended in."""

    def begin_period(self, feed: Feed) -> None:
        """Called on every rank before a period's first step. A checkpoint must hold whatever it changes."""


class Trainer:
    def __init__(
        self, objective: Trainable, feed: Feed, plan: BatchPlan, settings: TrainConfig, runtime: Runtime, precision: str
    ) -> None:
        self.objective, self.feed, self.plan, self.settings = objective, feed, plan, settings
        self.device, self.precision = runtime.device, precision
        self.model = runtime.prepare(objective)
        self.parameters = list(objective.parameters())
        self.optimizer = build_optimizer(objective, settings)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        self.step, self.total = 0, total_steps(settings, plan)
        self.scheduled = scheduled_steps(settings, plan.steps_per_epoch)
        self.seconds_waited = 0.0
        """For batches, so far."""

    def train(self, hooks: Sequence[Hook] = ()) -> None:
        """Go on to the last step, or until a hook on any rank asks to stop."""
        log_every = min(self.settings.log_every, max(1, self.scheduled // 20))
        for hook in hooks:
            hook.restore(self)
        with ExitStack() as attached:
            attached.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            for hook in hooks:
                attached.enter_context(hook.attached(self))
            for batch in self.batches():
                is_logged = self.step == 0 or self.is_due(log_every, self.step + 1)
                outcome = self.take_step(batch, is_logged, any(hook.wants_stop() for hook in hooks))
                for hook in hooks:
                    hook.after_step(self, outcome)
                if outcome.stopping:
                    raise Stopped

    def take_step(self, batch: Batch, is_logged: bool = False, wants_stop: bool = False) -> Outcome:
        lr = learning_rate(self.settings, self.step, self.plan.steps_per_epoch)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_share"]
        self._seed_the_step()
        self.optimizer.zero_grad()
        with global_statistics(), self.autocast():
            own_loss, readings = self.model(batch, is_logged)
        self.scaler.scale(own_loss).backward()
        self.scaler.unscale_(self.optimizer)
        own_norm = torch.nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None])

        # The step's one wait for the device. All ranks see the same sums, so they fail or stop together.
        sums = distributed.all_sum(torch.stack([own_loss, own_norm, torch.full_like(own_loss, wants_stop)]))
        loss, norm, stops = (value / len(batch.counts) for value in sums.tolist())
        # Under fp16 an overflowing gradient is routine, and the scaler skips that update.
        if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
            raise RunError(
                f"The loss or its gradient is not finite at step {self.step + 1}, so the run stopped before that "
                "update. Lower train.lr or raise loss.temperature, with a new `out`."
            )
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.step += 1
        if is_logged:
            readings |= {"train/loss": loss, "train/learning_rate": lr, "train/gradient_norm": norm}
        return Outcome(batch, readings, stopping=stops > 0)

    def batches(self) -> Iterator[Batch]:
        """Those still to come, one period at a time, so that the objective may use the loader in between."""
        for period, (start, stop) in enumerate(self.periods()):
            if start < stop:
                self.objective.period = period
            if start == self.step < stop:
                self.objective.begin_period(self.feed)
            asked = time.perf_counter()
            for batch in self.feed.batches(self.plan, self.step, stop):
                self.seconds_waited += time.perf_counter() - asked
                yield batch
                asked = time.perf_counter()

    def periods(self) -> list[tuple[int, int]]:
        """The steps at which each starts and stops."""
        starts = [min(int(share * self.scheduled), self.total) for share in self.objective.period_starts]
        return list(pairwise([*starts, self.total]))

    def is_due(self, every: int, step: int | None = None) -> bool:
        """Whether something that is done `every` few steps, and at the end, is due after this one."""
        step = self.step if step is None else step
        return step % every == 0 or step == self.total

    def autocast(self) -> torch.autocast:
        # Chunks that shared a cached cast of the weights would sum their gradients in half precision.
        half = HALF_TYPES.get(self.precision)
        return torch.autocast(self.device.type, half, half is not None, cache_enabled=not self.settings.chunk_size)

    def _seed_the_step(self) -> None:
        """For dropout, and whatever else draws from torch's global generator."""
        seed = int(generator(self.feed.seed, Stream.DROPOUT, self.step, distributed.rank()).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
