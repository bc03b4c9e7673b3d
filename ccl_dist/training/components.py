"""The components of a model before it is fitted. Every mistake in the settings surfaces when they are assembled."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import nn

from ccl_dist.core import plugins
from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.config import Config, DistillConfig, ModelConfig
from ccl_dist.core.errors import UserError
from ccl_dist.core.methods import METHODS
from ccl_dist.core.run_folder import PLUGIN_CODE
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.core.storage import sha256
from ccl_dist.data.image_views import ImageViews
from ccl_dist.data.loader import ArrayReader, DataLoader
from ccl_dist.data.sampler import BatchSampler
from ccl_dist.data.store import ImageStore
from ccl_dist.data.table_views import TableViews
from ccl_dist.methods.distillation import distillation_targets
from ccl_dist.methods.objective import Objective
from ccl_dist.model.heads import Clusters, Codes
from ccl_dist.model.inputs import Squares, TableColumns
from ccl_dist.model.model import Model
from ccl_dist.model.networks import BackboneStage, EncoderStage
from ccl_dist.model.stage import Stage
from ccl_dist.nn import distributed
from ccl_dist.nn.backbone import Backbone, load_weights, pretrained_backbone
from ccl_dist.nn.encoders import Encoder, encoder_spec
from ccl_dist.nn.transport import TRANSPORT_ROWS, Transport, fit_transport
from ccl_dist.nn.weights import fetch_weights, seeded
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.dataset import Dataset, ImageInputs, TableInputs
from ccl_dist.tables.splits import Split
from ccl_dist.training.clustering import Clustering
from ccl_dist.training.loop import Trainer, total_steps
from ccl_dist.training.optimizers import scheduled_steps
from ccl_dist.training.probing import Probing
from ccl_dist.training.quantising import Quantising
from ccl_dist.training.runtime import Runtime, choose_precision

WEIGHTS = "pretrained weights"
TaskType = Probing | Clustering
"""What a model is for. It names the `rows` to embed, can `fit` the stages after the encoder, and `assess` the model.

Building one refuses whatever would otherwise fail only after training.
"""


@dataclass(frozen=True)
class Components:
    data: Dataset
    config: Config
    task: TaskType
    backbone: Backbone | None
    encoder: Encoder
    objective: Objective | None
    """None if nothing is to be trained."""
    weights_checksum: str | None = None
    teacher: tuple[Backbone, str] | None = None
    """With the checksum of its weights."""

    @property
    def sampler(self) -> BatchSampler:
        return sampler_of(self.data, self.config)

    @property
    def steps(self) -> int:
        return total_steps(self.config.train, self.sampler) if self.objective else 0

    @property
    def has_frozen_backbone(self) -> bool:
        """Whether its features stand in for the images."""
        return bool(self.backbone) and not self.config.model.fine_tune

    @property
    def network(self) -> nn.Module:
        """From what the loader serves to the encoder's output."""
        is_tuned = self.backbone and self.config.model.fine_tune
        return nn.Sequential(cast(Backbone, self.backbone), self.encoder) if is_tuned else self.encoder

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one row, as `network` takes it."""
        return self.encoder.spec.input_shape if self.has_frozen_backbone else self.data.inputs.shape

    @property
    def fingerprints(self) -> dict[str, str]:
        others = {WEIGHTS: self.weights_checksum, "teacher": self.teacher and self.teacher[1]}
        others[PLUGIN_CODE] = plugins.checksum(self.config.import_paths) if self.objective else None
        return self.data.fingerprints | {part: each for part, each in others.items() if each}

    def precision(self, device: torch.device) -> str:
        return choose_precision(self.config.train.precision, device, self.input_shape)

    def trainer(self, loader: DataLoader, runtime: Runtime) -> Trainer:
        assert self.objective is not None
        return Trainer(self.objective, loader, self.sampler, self.config.train, runtime, self.precision(runtime.device))

    def stages(self) -> list[Stage]:
        """Up to the encoder."""
        if isinstance(inputs := self.data.inputs, TableInputs):
            first: Stage = TableColumns(inputs.preprocessing)
        else:
            decode_size = inputs.size if self.has_frozen_backbone else inputs.stored_size
            first = Squares(inputs.size, decode_size, inputs.images.bits, inputs.images.crop)
        backbone = [BackboneStage(self.backbone.cpu().eval())] if self.backbone else []
        return [first, *backbone, EncoderStage(self.encoder.cpu().eval())]

    def open_loader(self, device: torch.device, store: ImageStore | None = None) -> DataLoader:
        """Every rank calls it. Images are decoded here, or passed through the backbone, unless the cache has them."""
        inputs, config, features = self.data.inputs, self.config, None
        if isinstance(inputs, TableInputs):
            self._start_transport(inputs.matrix)
            return self._loader_of_rows(inputs.matrix, [each.width for each in inputs.preprocessing.features], device)
        store = store or ImageStore(config.data)
        if self.backbone and (self.has_frozen_backbone or self.objective):
            features = torch.from_numpy(store.features(self.backbone, self.weights_checksum, inputs.images, device))
            if not self.backbone.centre.any():  # a finished model keeps its own standardisation
                self.backbone.fit(features[self.data.rows(Split.TRAIN)])
            features = self.backbone.standardised(features)
            self._start_transport(features.numpy())
            if self.has_frozen_backbone:
                return self._loader_of_rows(features.numpy(), [1] * features.shape[1], device)
        if self.teacher:
            taught, rows, hide = (
                store.features(*self.teacher, inputs.images, device),
                self._shuffled_rows(),
                config.hide,
            )
            features = torch.from_numpy(
                distillation_targets(taught, self.data.conditions, rows, hide.dim, hide.strength)
            )
        reader = distributed.together(lambda: store.reader(inputs))
        fused = config.train.compile and device.type != "cpu"  # a CPU's own kernels beat the compiler's
        return DataLoader(reader, ImageViews(config.views, inputs.size, fused), config.seed, device, features)

    def _start_transport(self, matrix: Matrix) -> None:
        """Only `hide` lets it move the groups. For any other method it starts as the principal components."""
        body, rows = self.encoder.body, self._shuffled_rows()[:TRANSPORT_ROWS]
        if isinstance(body, Transport) and not body.basis.any():  # a finished model keeps its own
            moves = METHODS[self.config.method].moves_groups and self.config.hide.strength > 0
            fit_transport(body, matrix[rows], self.data.conditions[rows] if moves else np.full(len(rows), MISSING))

    def _loader_of_rows(self, matrix: Matrix, widths: list[int], device: torch.device) -> DataLoader:
        """`widths` are the columns' numbers of features."""
        config, conditions = self.config, self.data.conditions
        views = TableViews(config.views)
        if self.objective:  # only training needs donors and neighbours
            groups = conditions if METHODS[config.method].knows_groups else np.zeros_like(conditions)
            views = TableViews.of(config.views, torch.from_numpy(matrix), widths, groups, self._shuffled_rows(), device)
        return DataLoader(ArrayReader(matrix), views, config.seed, device)

    def _shuffled_rows(self) -> Ints:
        return generator(self.config.seed, Stream.SAMPLE).permutation(self.data.rows(Split.TRAIN))


def assemble(data: Dataset, config: Config) -> Components:
    task, method = _task_type(data, config), METHODS[config.method]
    settings = config.model.model_copy(update={"encoder": method.encoder or config.model.encoder})
    backbone, checksum, input_shape = None, None, data.inputs.shape
    if settings.backbone:
        backbone, checksum = pretrained_backbone(config.model, input_shape)
        input_shape = (backbone.encoder.dim,)
    if tuned := backbone if settings.fine_tune and method.trains else None:
        tuned.unfreeze()
    if settings.backbone:  # the weights and the normalisation are then the backbone's
        settings = settings.model_copy(update={"weights": None, "mean": None, "std": None})
    bottleneck = config.hide.dim if method.hides else None
    head = (settings.projector_hidden, config.hide.dim) if method.distils else None
    spec = replace(encoder_spec(settings, input_shape), bottleneck=bottleneck, head=head, groups=len(data.groups.names))
    with seeded(config.seed):
        encoder = Encoder(spec)
        if settings.weights and not method.encoder:
            load_weights(encoder, path := fetch_weights(settings.weights))
            checksum = sha256(path)
        steps = scheduled_steps(config.train, sampler_of(data, config).steps_per_epoch)
        objective = Objective(encoder, data, config, steps, tuned) if method.trains else None
    teacher = _teacher(data, config.distill) if method.distils else None
    return Components(data, config, task, backbone, encoder, objective, checksum, teacher)


def _teacher(data: Dataset, settings: DistillConfig) -> tuple[Backbone, str]:
    if not isinstance(data.inputs, ImageInputs):
        raise UserError("method=distill is for images. For a table or embeddings, use method=hide.")
    return pretrained_backbone(
        ModelConfig(backbone=settings.teacher), (3, settings.teacher_size, settings.teacher_size)
    )


def reassemble(data: Dataset, config: Config, model: Model, checksum: str | None) -> Components:
    """Those of a finished model, of which only the last stages are to be fitted again."""
    task = _task_type(data, config, model)
    return Components(data, config, task, model.backbone, model.encoder, None, checksum)


def sampler_of(data: Dataset, config: Config, mixed: bool = False) -> BatchSampler:
    rows, train = data.rows(Split.TRAIN), config.train
    return BatchSampler(
        rows,
        data.groups.codes[rows],
        train.batch_size,
        config.seed,
        "mixed" if mixed else train.batches,
        train.norm_rows,
    )


def _task_type(data: Dataset, config: Config, finished: Model | None = None) -> TaskType:
    clusters, codes = (finished.find(Clusters), finished.find(Codes)) if finished else (None, None)
    if config.clusters:
        return Clustering(data, config.cluster, config.seed, clusters)
    quantising = Quantising(data, config) if config.quantises and not finished else None
    return Probing(data, config.eval, config.seed, METHODS[config.method].trains, quantising, codes)
