"""The stages that narrow an embedding and give it few distinct values, such as the most that `hide.max_dp` allows."""

from dataclasses import dataclass

import numpy as np

from ccl_dist.constraints.variation import FEWEST_CODES, EncoderCertificate, GroupSample, Uncertifiable
from ccl_dist.core.arrays import Ints, Mask, Matrix
from ccl_dist.core.config import Config, EvalConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.dataset import Dataset, ImageInputs, TableInputs
from ccl_dist.metrics.scored import Embedded
from ccl_dist.model.heads import Codes, Leading
from ccl_dist.model.stage import Transform
from ccl_dist.nn.codebook import MAX_ROWS
from ccl_dist.tables.checks import refuse_made_up_rows
from ccl_dist.tables.splits import Split
from ccl_dist.training.sizing import Size, Sizing

SELECTION_SHARE = 0.25  # of the validation rows. The others are certification rows.
SIZES = (FEWEST_CODES, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
USED_ROOM = 0.75  # of the variation that noise leaves, since new rows show more than those that were fitted to
ROOM = 0.97  # of the limit, for the forecast of the chosen codebook
MAX_TABLE_ROWS = 200_000
MAX_IMAGES = 50_000


def most_rows(data: Dataset, settings: EvalConfig) -> int:
    """Resolve `eval.max_rows`."""
    return settings.max_rows or (MAX_IMAGES if isinstance(data.inputs, ImageInputs) else MAX_TABLE_ROWS)


def refuse_unfit_to_certify(data: Dataset, was_fitted: bool) -> None:
    """Refuse rows on which a certificate would not be true of their population.

    If the embedding `was_fitted` to the training rows, those must have no person in common with the validation rows.
    """
    if data.settings.skew:
        raise UserError(
            "data.skew resamples the rows, so a limit that they show would not hold for the data. Unset one.",
            code="skewed-rows",
        )
    if was_fitted and data.findings.divided:
        raise UserError(data.findings.divided, code="divided-person")
    if isinstance(data.inputs, TableInputs) and data.settings.screen:
        for classes in data.tasks.values() or [data.groups]:
            refuse_made_up_rows(data.inputs.preprocessing, data.inputs.columns, classes.codes)


@dataclass
class Quantising:
    """Fits the size of an embedding after training. When it is built, it refuses a limit that the rows cannot show."""

    data: Dataset
    config: Config

    def __post_init__(self) -> None:
        if self.config.hide.is_chosen and not isinstance(self.data.inputs, TableInputs):
            raise UserError(
                "`auto` sizes are for tables and embeddings. Set hide.dim and hide.codes to numbers.",
                code="tables-only",
            )
        limit = self.config.hide.max_dp
        if limit is None:
            return
        if len(self.data.groups.names) < 2 or self.data.sensitive_values is not None:
            raise Uncertifiable(
                "max_dp needs an attribute with two groups or more. Give one that is not continuous.", code="one-group"
            )
        refuse_unfit_to_certify(self.data, was_fitted=True)
        rows = self.data.rows(Split.VAL)[: most_rows(self.data, self.config.eval)]
        _, is_for_certification = self._parts(rows)
        self._sample(rows[is_for_certification]).refuse_too_few(limit, int((~self.data.is_copy).sum()))

    def fit(self, train: Embedded, val: Embedded) -> list[Transform]:
        """Return the stages that follow the encoder, whose whole output `train` and `val` hold."""
        hide = self.config.hide
        certificate = None
        if hide.max_dp is None:
            size = Sizing(self.data, hide, self.config.seed, train, val).choose()
        else:
            size, certificate = self._certified(train, val, hide.max_dp)

        stages: list[Transform] = [Leading(size.width)] if hide.is_chosen else []
        if size.codebook:
            stages.append(Codes(size.codebook, certificate))
        return stages

    def _certified(self, train: Embedded, val: Embedded, limit: float) -> tuple[Size, EncoderCertificate]:
        """Find the most codes that the limit allows, at the width that keeps the most of the row, and certify them."""
        narrowest, *wider = self.config.hide.widths
        selection, certification = (val.where(part) for part in self._parts(val.rows))
        sizing = Sizing(self.data, self.config.hide, self.config.seed, train, selection)
        labels = self._labels(sizing.shuffled.rows)
        training_sample = self._sample(sizing.shuffled.rows[:MAX_ROWS])
        selection_sample = self._sample(selection.rows)
        sample = self._sample(certification.rows)

        def fitted(width: int, k: int) -> Size:
            variation = USED_ROOM * max(sample.room(training_sample, k, limit), 0)
            return sizing.coded(width, k, variation, labels)

        def forecast(size: Size) -> float:
            return sample.forecast(training_sample, selection_sample, size.codes(selection.x))

        tried: list[Size] = []
        forecasts: list[float] = []
        for k in SIZES:
            if tried and (sample.room(training_sample, k, limit) < 0 or min(forecasts[-3:]) > 1.2 * limit):
                break
            tried.append(fitted(narrowest, k))
            forecasts.append(forecast(tried[-1]))
        enough = max(ROOM * limit, min(forecasts))
        chosen = max(position for position, bound in enumerate(forecasts) if bound <= enough)

        rivals = [fitted(width, SIZES[chosen]) for width in wider]
        rivals = [size for size in rivals if forecast(size) <= enough]
        best = sizing.worth_their_width([tried[chosen], *rivals])[-1]

        for misses, size in enumerate([best, *reversed(tried[:chosen])]):
            certificate = sample.certify(size.codes(certification.x), size.n_codes, limit, misses)
            if certificate.bound <= limit and certificate.codes >= FEWEST_CODES:
                return size, certificate
        raise Uncertifiable(
            f"No codebook could be certified at a dp of {limit:g}: the bound for {certificate.codes} code(s) is "
            f"{certificate.bound:.3f}. Loosen the limit, raise the strength, or give about twice as many rows.",
            code="not-certified",
        )

    def _parts(self, rows: Ints) -> tuple[Mask, Mask]:
        """Divide validation `rows` into selection rows and certification rows.

        A person's rows stay together, and anyone who also has a training row is in neither part.
        """
        people = self.data.ids[rows]
        draws = generator(self.config.seed, Stream.SPLIT).random(self.data.ids.max() + 1)[people]
        is_new = ~np.isin(people, self.data.ids[self.data.rows(Split.TRAIN)])
        return is_new & (draws < SELECTION_SHARE), is_new & (draws >= SELECTION_SHARE)

    def _sample(self, rows: Ints) -> GroupSample:
        return GroupSample(
            attribute=" & ".join(self.data.attributes),
            groups=self.data.groups.take(rows),
            ids=self.data.ids[rows],
            confidence=self.config.eval.confidence or 0.95,
            is_copy=self.data.is_copy[rows],
        )

    def _labels(self, rows: Ints) -> Matrix | None:
        """Return the one-hot labels [rows, all tasks' classes], or None if the encoder may not see any."""
        if not self.config.may_see_labels:
            return None
        parts = []
        for name, labels in self.data.tasks.items():
            is_usable = np.isin(rows, self.data.labelled(name, self.config.eval.label_fraction, self.config.seed))
            parts.append(is_usable[:, None] & (labels.codes[rows, None] == np.arange(len(labels.names))))
        return np.hstack(parts).astype(np.float32) if parts else None
