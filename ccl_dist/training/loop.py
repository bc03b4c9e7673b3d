"""The one training loop."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch

from ccl_dist import distributed
from ccl_dist.config import Config
from ccl_dist.console import log
from ccl_dist.data.plan import BatchPlan, Stream, generator
from ccl_dist.errors import RunError
from ccl_dist.models.batch_norm import global_statistics
from ccl_dist.runs import RunFolder
from ccl_dist.training import checkpoints
from ccl_dist.training.feed import Batch, Feed
from ccl_dist.training.monitor import Monitor
from ccl_dist.training.objectives import Objective, Readings
from ccl_dist.training.optimizers import build_optimizer, learning_rate
from ccl_dist.training.runtime import Runtime
from ccl_dist.training.stopping import Stopped, StopRequest


def total_steps(config: Config, plan: BatchPlan) -> int:
    scheduled = config.train.epochs * plan.steps_per_epoch
    return min(scheduled, config.train.max_steps or scheduled)


class Trainer:
    def __init__(self, config: Config, runtime: Runtime, objective: Objective, feed: Feed, plan: BatchPlan) -> None:
        self.config, self.runtime, self.objective, self.feed, self.plan = (config, runtime, objective, feed, plan)
        self.model = runtime.prepare(objective)
        self.weights = list(objective.parameters())
        self.optimizer = build_optimizer(objective, config.train)
        self.scaler = runtime.accelerator.scaler or torch.amp.GradScaler(enabled=False)
        self.step, self.total = 0, total_steps(config, plan)

    def train(self, stop: StopRequest, validate: Callable[[], Readings] | None = None) -> None:
        """Continue from the newest checkpoint to the last step, or until any rank is asked to stop."""
        train, every = self.config.train, self.config.eval.every
        log_every = min(train.log_every, max(1, train.epochs * self.plan.steps_per_epoch // 20))
        logged = self._resume()
        writer = checkpoints.Writer(self.config.folder / "checkpoints")
        with stop.deferred(), writer, Monitor(self.config, self.step, self.total, logged) as monitor:
            for batch in monitor.timed(self.batches()):
                observe = self.step == 0 or self._is_due(self.step + 1, log_every)
                readings, stopping = self.take_step(batch, observe, stop.received is not None)
                monitor.record(self.step, batch, readings)
                if validate and every and self._is_due(self.step, every):
                    monitor.scalars(self.step, validate())
                if stopping or self._is_due(self.step, train.checkpoint_every):
                    distributed.on_main(partial(self._save, writer, monitor, last=stopping or self.step == self.total))
                    stop.progressed = True
                if stopping:
                    raise Stopped
        if any(distributed.all_objects(stop.received)):  # it came during the last step
            raise Stopped

    def take_step(self, batch: Batch, observe: bool = False, wants_stop: bool = False) -> tuple[Readings, bool]:
        """One update. Returns readings if asked to `observe`, and whether any rank wants to stop."""
        lr = learning_rate(self.config.train, self.step, self.plan.steps_per_epoch)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self._seed_dropout()
        self.optimizer.zero_grad()
        with global_statistics(self.runtime.device):
            own_loss, readings = self.model(batch, observe)
        self.scaler.scale(own_loss).backward()
        self.scaler.unscale_(self.optimizer)
        own_norm = torch.nn.utils.get_total_norm([w.grad for w in self.weights if w.grad is not None])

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
        if observe:
            readings |= {"train/loss": loss, "train/learning_rate": lr, "train/gradient_norm": norm}
        return readings, stops > 0

    def batches(self) -> Iterator[Batch]:
        """Those still to come, one stage at a time, so that the objective may use the loader in between."""
        scheduled = self.config.train.epochs * self.plan.steps_per_epoch
        starts = [min(int(share * scheduled), self.total) for share in self.objective.stages]
        for stage, (start, stop) in enumerate(pairwise([*starts, self.total])):
            if start < stop:
                self.objective.stage = stage
            if start == self.step < stop:
                self.objective.begin_stage(self.feed)
            yield from self.feed.batches(self.plan, self.step, stop)

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.total

    def _seed_dropout(self) -> None:
        seed = int(generator(self.config.seed, Stream.DROPOUT, self.step, distributed.rank()).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.runtime.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _save(self, writer: checkpoints.Writer, monitor: Monitor, last: bool) -> None:
        extras = {"scaler": self.scaler.state_dict(), "logged": monitor.flush()}
        writer.start(checkpoints.Checkpoint.capture(self.step, self.objective, self.optimizer, **extras))
        if last:
            writer.wait()
        RunFolder(self.config.folder).update(step=self.step)

    def _resume(self) -> dict[str, int]:
        path = distributed.on_main(lambda: checkpoints.newest_intact(self.config.folder / "checkpoints"))
        if path is None:
            return {}
        checkpoint = checkpoints.read_checkpoint(path)
        checkpoint.restore(self.objective, self.optimizer)
        if checkpoint.extras["scaler"]:
            self.scaler.load_state_dict(checkpoint.extras["scaler"])
        self.step = checkpoint.step
        log.info("Resuming from step %s of %s", f"{self.step:,}", f"{self.total:,}")
        return checkpoint.extras["logged"]
