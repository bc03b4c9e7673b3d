"""The stages that narrow an embedding and give it few distinct values, such as the most that `hide.max_dp` allows."""

from dataclasses import dataclass

import numpy as np

from ccl_dist.constraints.variation import FEWEST_CODES, EncoderCertificate, Judges, Uncertifiable
from ccl_dist.core.arrays import Mask, Matrix
from ccl_dist.core.config import Config, EvalConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.dataset import Dataset, ImageInputs, TableInputs
from ccl_dist.metrics.scored import Embedded
from ccl_dist.model.stage import Transform
from ccl_dist.nn.codebook import MAX_ROWS, fit_codebook
from ccl_dist.tables.checks import refuse_made_up_rows
from ccl_dist.tables.splits import Split
from ccl_dist.training.sizing import Size, Sizing

CHOOSING_SHARE = 0.25  # of the validation rows. The others judge.
SIZES = (FEWEST_CODES, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
USED_ROOM = 0.75  # of the variation that noise leaves, since new rows show more than those that were fitted to
ROOM = 0.97  # of the limit, for the forecast of the chosen codebook
MAX_TABLE_ROWS = 200_000
MAX_IMAGES = 50_000


def most_rows(data: Dataset, settings: EvalConfig) -> int:
    """Resolve `eval.max_rows`."""
    return settings.max_rows or (MAX_IMAGES if isinstance(data.inputs, ImageInputs) else MAX_TABLE_ROWS)


def refuse_unfit_to_judge(data: Dataset, was_fitted: bool) -> None:
    """Refuse rows on which a certificate would not be true of their population.

    If the embedding `was_fitted` to the training rows, those must have no person in common with the validation rows.
    """
    if data.settings.skew:
        raise UserError(
            "data.skew resamples the rows, so a limit that they show would not hold for the data. Unset one.",
            code="skewed-rows",
        )
    if was_fitted and (reason := data.findings.divided):
        raise UserError(reason, code="divided-person")
    if isinstance(data.inputs, TableInputs) and data.settings.screen:
        for classes in data.tasks.values() or [data.groups]:
            refuse_made_up_rows(data.inputs.preprocessing, data.inputs.columns, classes.codes)


@dataclass
class Quantising:
    """Building it refuses a limit that the rows could never show."""

    data: Dataset
    config: Config

    def __post_init__(self) -> None:
        if self.config.hide.is_chosen and not isinstance(self.data.inputs, TableInputs):
            raise UserError(
                "`auto` sizes are for tables and embeddings. Set hide.dim and hide.codes to numbers.",
                code="tables-only",
            )
        if (limit := self.config.hide.max_dp) is None:
            return
        if len(self.data.groups.names) < 2 or self.data.sensitive_values is not None:
            raise Uncertifiable(
                "max_dp needs an attribute with two groups or more. Give one that is not continuous.", code="one-group"
            )
        refuse_unfit_to_judge(self.data, was_fitted=True)
        rows = self.data.rows(Split.VAL)[: most_rows(self.data, self.config.eval)]
        self._judges(rows[self._parts(rows)[1]]).refuse_too_few(limit, int((~self.data.is_copy).sum()))

    def fit(self, train: Embedded, val: Embedded) -> list[Transform]:
        hide = self.config.hide
        if hide.max_dp is None:
            stages = Sizing(self.data, hide, self.config.seed, train, val).choose().stages()
        else:
            size, certificate = self._certified(train, val, hide.max_dp)
            stages = size.stages(certificate)
        return stages if hide.is_chosen else stages[1:]

    def _certified(self, train: Embedded, val: Embedded, limit: float) -> tuple[Size, EncoderCertificate]:
        """The most codes that the limit allows, at the width that keeps the most of the row."""
        hide, seed = self.config.hide, self.config.seed
        order = generator(seed, Stream.SAMPLE).permutation(len(train.rows))
        z, rows = train.x[order], train.rows[order]
        groups, ids, labels = self.data.conditions[rows], self.data.ids[rows], self._labels(rows)
        choosing, judging = (val.where(part) for part in self._parts(val.rows))
        learners, choosers, judges = map(self._judges, (rows[:MAX_ROWS], choosing.rows, judging.rows))

        def fitted(width: int, k: int) -> Size:
            allowed = USED_ROOM * max(judges.room(learners, k, limit), 0)
            return Size(width, fit_codebook(z[:, :width], k, seed, groups, allowed, labels, ids))

        def forecast(size: Size) -> float:
            return judges.forecast(learners, choosers, size.codes(choosing.x))

        tried, forecasts = list[Size](), list[float]()
        for k in SIZES:
            if tried and (judges.room(learners, k, limit) < 0 or min(forecasts[-3:]) > 1.2 * limit):
                break
            tried.append(fitted(hide.widths[0], k))
            forecasts.append(forecast(tried[-1]))
        enough = max(ROOM * limit, min(forecasts))
        chosen = max(position for position, each in enumerate(forecasts) if each <= enough)

        wider = [fitted(width, SIZES[chosen]) for width in hide.widths[1:]]
        rivals = [tried[chosen], *(size for size in wider if forecast(size) <= enough)]
        best = Sizing(self.data, hide, seed, train, choosing).worth_their_width(rivals)[-1]

        for misses, size in enumerate([best, *reversed(tried[:chosen])]):
            certificate = judges.certify(size.codes(judging.x), size.n_codes, limit, misses)
            if certificate.bound <= limit and certificate.codes >= FEWEST_CODES:
                return size, certificate
        raise Uncertifiable(
            f"No codebook could be certified at a dp of {limit:g}: the bound for {certificate.codes} code(s) is "
            f"{certificate.bound:.3f}. Loosen the limit, raise the strength, or give about twice as many rows.",
            code="not-certified",
        )

    def _parts(self, rows: np.ndarray) -> tuple[Mask, Mask]:
        """Which of these validation rows choose, and which judge. A person's rows stay together."""
        draws = generator(self.config.seed, Stream.SPLIT).random(self.data.ids.max() + 1)[self.data.ids[rows]]
        counts = ~np.isin(self.data.ids[rows], self.data.ids[self.data.rows(Split.TRAIN)])
        return counts & (draws < CHOOSING_SHARE), counts & (draws >= CHOOSING_SHARE)

    def _judges(self, rows: np.ndarray) -> Judges:
        return Judges(
            " & ".join(self.data.attributes),
            self.data.groups.take(rows),
            self.data.ids[rows],
            self.config.eval.confidence or 0.95,
            self.data.is_copy[rows],
        )

    def _labels(self, rows: np.ndarray) -> Matrix | None:
        """[rows, all tasks' classes], if the encoder may see labels."""
        parts = []
        for name, labels in self.data.tasks.items() if self.config.may_see_labels else ():
            is_usable = np.isin(rows, self.data.labelled(name, self.config.eval.label_fraction, self.config.seed))
            parts.append(is_usable[:, None] & (labels.codes[rows, None] == np.arange(len(labels.names))))
        return np.hstack(parts).astype(np.float32) if parts else None
