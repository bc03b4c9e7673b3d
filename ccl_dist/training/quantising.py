"""The stages that narrow an embedding and give it few distinct values, such as the most that `hide.max_dp` allows.

An embedding's "size" is its width, with any codebook. No classifier on codes has a dp above the total "variation"
between two groups' shares of the codes, so that is what is certified. The codebook is fitted on training rows, chosen
on "selection" rows, and certified on "certification" rows. The last two divide the validation rows.

constraints/variation.py has the statistics. The "room" is the true variation that the limit leaves beside the noise of
the samples. A "forecast" estimates the certificate's bound from the selection rows.
"""

from dataclasses import dataclass

import numpy as np

from ccl_dist.constraints.made_up import refuse_made_up_rows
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
from ccl_dist.tables.splits import Split
from ccl_dist.training.sizing import Size, Sizing

SELECTION_SHARE = 0.25  # of the validation rows. The others are certification rows.
CODE_COUNTS = (FEWEST_CODES, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
USED_ROOM = 0.75  # the share of the room that fitting aims at, since new rows show more variation than fitted ones
FALLBACKS = 3
FORECAST_SHARE = 0.97  # of the limit, within which the chosen codebook's forecast should lie
MAX_TABLE_ROWS = 200_000
MAX_IMAGES = 50_000


def most_rows(data: Dataset, settings: EvalConfig) -> int:
    """Return `eval.max_rows` or its default: the most training rows, and the most validation rows, to embed."""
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
        _, is_for_certification = self._selection_and_certification(rows)
        self._sample(rows[is_for_certification]).refuse_too_few(limit, all_rows=int((~self.data.is_copy).sum()))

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
        selection, certification = (val.where(part) for part in self._selection_and_certification(val.rows))
        sizing = Sizing(self.data, self.config.hide, self.config.seed, train, selection)
        labels = self._labels(sizing.shuffled.rows)
        training_sample = self._sample(sizing.shuffled.rows[:MAX_ROWS])
        selection_sample = self._sample(selection.rows)
        certification_sample = self._sample(certification.rows)

        def room(k: int) -> float:
            return certification_sample.room(training_sample, k, limit)

        def fitted(width: int, k: int, share_of_room: float = USED_ROOM) -> Size:
            return sizing.coded(width, k, share_of_room * max(room(k), 0), labels)

        def forecast(size: Size) -> float:
            return certification_sample.forecast(training_sample, selection_sample, size.codes(selection.x))

        # At the narrowest width, try ever more codes, until no room is left or three in a row are far over the limit.
        tried: list[Size] = []
        forecasts: list[float] = []
        for k in CODE_COUNTS:
            if tried and (room(k) < 0 or min(forecasts[-3:]) > 1.2 * limit):
                break
            tried.append(fitted(narrowest, k))
            forecasts.append(forecast(tried[-1]))
        acceptable_forecast = max(FORECAST_SHARE * limit, min(forecasts))  # if none is within the limit, the best
        chosen = max(position for position, bound in enumerate(forecasts) if bound <= acceptable_forecast)

        # That many codes may keep more of the row if they are fitted to a wider embedding.
        rivals = [fitted(width, CODE_COUNTS[chosen]) for width in wider]
        rivals = [size for size in rivals if forecast(size) <= acceptable_forecast]
        best = sizing.worth_their_width([tried[chosen], *rivals])[-1]

        # Each miss widens the next bound. So the fallbacks are few, and have far fewer and more even codes each time.
        for misses in range(1 + FALLBACKS):
            k = CODE_COUNTS[chosen * (FALLBACKS - misses) // FALLBACKS]
            size = fitted(narrowest, k, share_of_room=USED_ROOM / 2**misses) if misses else best
            certificate = certification_sample.certify(size.codes(certification.x), size.n_codes, limit, misses)
            if certificate.bound <= limit and certificate.codes >= FEWEST_CODES:
                return size, certificate
        raise Uncertifiable(
            f"No codebook could be certified at a dp of {limit:g}: the bound for {certificate.codes} code(s) is "
            f"{certificate.bound:.3f}. Loosen the limit, raise the strength, or give about twice as many rows.",
            code="not-certified",
        )

    def _selection_and_certification(self, rows: Ints) -> tuple[Mask, Mask]:
        """Divide validation `rows` [n], and return the masks [n] of the selection rows and the certification rows.

        A person's rows stay together, and anyone who also has a training row is in neither part.
        """
        people = self.data.ids[rows]  # numbers from 0, which are equal for one person's rows
        draws = generator(self.config.seed, Stream.SPLIT).random(self.data.ids.max() + 1)[people]
        is_new = ~np.isin(people, self.data.ids[self.data.rows(Split.TRAIN)])
        return is_new & (draws < SELECTION_SHARE), is_new & (draws >= SELECTION_SHARE)

    def _sample(self, rows: Ints) -> GroupSample:
        """Return these rows' groups and people, in the form that estimates and bounds the variation."""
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
