"""The one training loop. It writes nothing and prints nothing: callbacks do that."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from ccl_dist.core.config import TrainConfig
from ccl_dist.core.console import progress
from ccl_dist.core.errors import RunError, Stopped
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.loader import Batch, DataLoader
from ccl_dist.data.sampler import BatchSampler
from ccl_dist.methods.objective import Objective
from ccl_dist.methods.term import Logs
from ccl_dist.nn import distributed
from ccl_dist.training.optimizers import build_optimizer, learning_rate, scheduled_steps
from ccl_dist.training.overflow import keeping_statistics_finite
from ccl_dist.training.poll import StopPoll
from ccl_dist.training.runtime import Runtime

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def total_steps(train: TrainConfig, sampler: BatchSampler) -> int:
    """Return how many steps training takes: those of the schedule, unless `train.max_steps` ends it sooner."""
    scheduled = scheduled_steps(train, sampler.steps_per_epoch)
    return min(scheduled, train.max_steps or scheduled)


@dataclass(frozen=True)
class StepOutput:
    """What the callbacks are told about a step that has been taken."""

    batch: Batch
    logs: Logs
    """The step's numbers by name. There are none unless the step is logged."""
    stopping: bool
    """Whether a callback on any rank has asked to stop."""


class Trainer:
    """The optimiser and the count of steps, with the loop that trains an objective. Every rank has one."""

    def __init__(
        self,
        objective: Objective,
        loader: DataLoader,
        sampler: BatchSampler,
        settings: TrainConfig,
        runtime: Runtime,
        precision: str,
        pretrained: nn.Module | None = None,
    ) -> None:
        """`pretrained` is the part of the objective whose weights did not start at random."""
        self.objective = objective
        self.loader = loader
        self.sampler = sampler
        self.settings = settings
        self.device = runtime.device
        self.precision = precision
        self.model = runtime.prepare(objective)
        """The objective as it is called, which on several ranks is inside DDP."""
        self.parameters = [weight for weight in objective.parameters() if weight.requires_grad]
        self.optimizer = build_optimizer(objective, settings, pretrained)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        self.step = 0
        """How many steps have been taken."""
        self.total = total_steps(settings, sampler)
        """The step at which training ends."""
        self.scheduled = scheduled_steps(settings, sampler.steps_per_epoch)
        """The number of steps that the learning rate and the phases are planned for."""
        self.seconds_waited = 0.0
        """How long the loop has waited for batches so far."""
        self.forward_seconds = 0.0
        """How long the last logged step's forward pass took, without its waits for other ranks."""
        self._poll = StopPoll(self.device)

    def train(self, callbacks: Sequence["Callback"] = ()) -> None:
        """Go on to the last step, from any that a callback restores. Raise `Stopped` if any rank's callback asks."""
        log_every = min(self.settings.log_every, max(1, self.scheduled // 20))
        for callback in callbacks:
            callback.restore(self)
        with ExitStack() as attached:
            attached.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            for callback in callbacks:
                attached.enter_context(callback.attached(self))
            for batch in self.batches():
                is_logged = self.step == 0 or self.is_due(log_every, self.step + 1)
                wants_stop = any(callback.wants_stop() for callback in callbacks)
                output = self.take_step(batch, is_logged, wants_stop)
                for callback in callbacks:
                    callback.after_step(self, output)
                if output.stopping:
                    raise Stopped

    def take_step(self, batch: Batch, is_logged: bool = False, wants_stop: bool = False) -> StepOutput:
        """Update the weights once. `wants_stop` is this rank's wish, and the output says what all ranks agree on."""
        lr = learning_rate(self.settings, self.step, self.sampler.steps_per_epoch)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_share"]
        self._seed_the_step()
        self.optimizer.zero_grad()
        loss, logs = self._forward(batch, is_logged)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)

        # Reading a number makes the host wait for a GPU, so there it is done only before a step is logged or saved.
        is_read = is_logged or self._reads_every_step() or self.is_due(self.settings.checkpoint_every, self.step + 1)
        stopping = False
        if is_read or self._poll.has_passed(self.step, wants_stop):
            loss_and_norm, stopping = self._read(loss, wants_stop)
            if is_logged:
                logs |= loss_and_norm | {"train/learning_rate": lr}

        if self.settings.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.settings.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.step += 1
        self.objective.after_step(self.step)
        return StepOutput(batch, logs, stopping)

    def _reads_every_step(self) -> bool:
        """Tell whether reading the loss is free, as it is where no GPU must be waited for."""
        return self.device.type == "cpu"

    def _forward(self, batch: Batch, is_logged: bool) -> tuple[Tensor, Logs]:
        with ExitStack() as contexts:
            contexts.enter_context(self.autocast())
            if self.scaler.is_enabled():
                contexts.enter_context(keeping_statistics_finite(self.objective))
            if is_logged:
                contexts.enter_context(self._timing_the_forward_pass())
            return self.model(batch, is_logged)

    @contextmanager
    def _timing_the_forward_pass(self) -> Iterator[None]:
        started = distributed.clock(self.device)
        with distributed.timing_waits() as waits:
            yield
        self.forward_seconds = distributed.clock(self.device) - started - sum(waits)

    def _read(self, loss: Tensor, wants_stop: bool) -> tuple[Logs, bool]:
        """Return the batch's loss and gradient norm as logs, and whether any rank wants to stop.

        It raises `RunError` if training has diverged. The numbers are summed over ranks, so all ranks fail or stop
        together.
        """
        gradients = [weight.grad for weight in self.parameters if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        sums = distributed.all_sum(torch.stack([loss, norm, torch.full_like(loss, wants_stop)]))
        mean_loss, mean_norm, stops = (sums / distributed.world_size()).tolist()
        # Under fp16 an overflow is routine: the scaler skips that update. If no scale helps, the run has diverged.
        scaler_can_recover = self.scaler.is_enabled() and self.scaler.get_scale() >= 1
        if not math.isfinite(mean_loss + mean_norm) and not scaler_can_recover:
            raise RunError(
                f"The loss or its gradient is not finite at step {self.step + 1}, so the run stopped before it saved "
                "that. Lower train.lr or raise loss.temperature, with a new `out`.",
                code="diverged",
            )
        return {"train/loss": mean_loss, "train/gradient_norm": mean_norm}, stops > 0

    def batches(self) -> Iterator[Batch]:
        """Yield the batches still to come, and tell the objective when a phase of its training begins.

        The loader is asked for one phase at a time, so that the objective may use it in between.
        """
        for phase, (start, stop) in enumerate(self.phases()):
            if start < stop:
                self.objective.phase = phase
            if start == self.step < stop:  # a run that resumes within the phase has begun it already
                self.objective.begin_phase(self.loader)
            asked = time.perf_counter()
            for batch in self.loader.batches(self.sampler, self.step, stop):
                self.seconds_waited += time.perf_counter() - asked
                yield batch
                asked = time.perf_counter()

    def phases(self) -> list[tuple[int, int]]:
        """Return the step at which each phase starts, and the step at which it stops."""
        starts = [min(int(share * self.scheduled), self.total) for share, _ in self.objective.phases.schedule]
        return list(pairwise([*starts, self.total]))

    def is_due(self, every: int, step: int | None = None) -> bool:
        """Tell whether something that is done `every` few steps, and at the end, is due once `step` steps are taken.

        By default, `step` is the number taken so far.
        """
        step = self.step if step is None else step
        return step % every == 0 or step == self.total

    def autocast(self) -> torch.autocast:
        half = HALF_TYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype=half, enabled=half is not None)

    def _seed_the_step(self) -> None:
        """Seed torch's global generator by the step and the rank, for dropout and whatever else draws from it."""
        seed = int(generator(self.loader.seed, Stream.DROPOUT, self.step, distributed.rank()).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


class Callback:
    """Hooks into `fit` and its loop, which by default do nothing. Every rank calls its callbacks in the given order."""

    @contextmanager
    def fitting(self, loader: DataLoader) -> Iterator[None]:
        """Wrap the time in which the ranks work together: any training, and the embedding of the rows."""
        yield

    def restore(self, trainer: Trainer) -> None:
        """Move the trainer to a later step, if there is one to resume at. It comes before any callback is attached."""

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        """Wrap the training loop."""
        yield

    def wants_stop(self) -> bool:
        """Tell whether this rank wants all ranks to stop."""
        return False

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        """React to a step, whose update has been made."""


class ProgressBar(Callback):
    """A callback that shows the steps taken, the last logged loss and the speed."""

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        self._note = ""
        self._rows = 0
        self._started = time.perf_counter()
        with progress("Training", trainer.total, trainer.step) as self._advance:
            yield

    def after_step(self, trainer: Trainer, output: StepOutput) -> None:
        self._rows += len(output.batch.rows)
        if output.logs:
            speed = self._rows / (time.perf_counter() - self._started)
            self._note = f"loss {output.logs['train/loss']:.3f}, {speed:,.0f} {output.batch.unit}/s"
        self._advance(self._note)
