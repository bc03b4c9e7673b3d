"""The components of a model before it is fitted. Every mistake in the settings surfaces when they are assembled.

`config.recipe` is the method's entry in core/methods.py. A "target" is a vector that is computed for each row before
training, for a term to aim at.
"""

from dataclasses import dataclass

import torch

from ccl_dist.core import migrations, plugins
from ccl_dist.core.config import Config
from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.core.run_folder import PLUGIN_CODE, WEIGHTS
from ccl_dist.core.storage import FORMAT
from ccl_dist.data.dataset import Dataset, ImageInputs, TableInputs
from ccl_dist.data.loader import DataLoader
from ccl_dist.data.sampler import BatchSampler
from ccl_dist.methods.objective import Objective
from ccl_dist.model.heads import Clusters, Codes, Leading
from ccl_dist.model.inputs import Squares, TableColumns
from ccl_dist.model.model import Model
from ccl_dist.model.networks import BackboneStage, EncoderStage
from ccl_dist.model.stage import Stage
from ccl_dist.nn.distributed import shares
from ccl_dist.nn.norm_policy import NormPolicy
from ccl_dist.nn.weights import seeded
from ccl_dist.tables.splits import Split
from ccl_dist.training.clustering import Clustering
from ccl_dist.training.loop import Trainer, total_steps
from ccl_dist.training.networks import Networks, Pretrained, ancestors_of, build_networks
from ccl_dist.training.optimizers import scheduled_steps
from ccl_dist.training.probing import Probing
from ccl_dist.training.quantising import Quantising
from ccl_dist.training.runtime import Runtime, choose_precision

TaskType = Probing | Clustering
"""What a model is for. It names the `rows` to embed, can `fit` the stages after the encoder, and `assess` the model.

Building one refuses whatever would otherwise fail only after training.
"""


@dataclass(frozen=True)
class Components:
    """Everything that `fit` needs for one model: the data, the settings, the task type, the networks and the loss."""

    data: Dataset
    config: Config
    task: TaskType
    networks: Networks
    objective: Objective | None
    """The loss and the modules that it trains, or None if nothing is to be trained."""
    is_stored: bool = False
    """Whether the networks are those of a stored model, which stay as they are."""
    samples_statistics: bool = True
    """Whether targets and a backbone's scale are fitted on a sample of the training rows. Older runs take all."""

    @property
    def sampler(self) -> BatchSampler:
        return sampler_of(self.data, self.config, self.objective.norm if self.objective else None)

    @property
    def steps(self) -> int:
        """The number of steps that training takes."""
        return total_steps(self.config.train, self.sampler) if self.objective else 0

    @property
    def fingerprints(self) -> dict[str, str]:
        """The checksums of the data, the pretrained weights and any plug-in's code, by the name of the part."""
        teacher = self.networks.teacher
        checksums = {
            WEIGHTS: self.networks.checksum,
            "teacher": teacher.checksum if teacher else None,
            PLUGIN_CODE: plugins.checksum(self.config.import_paths) if self.objective else None,
        }
        return self.data.fingerprints | {part: checksum for part, checksum in checksums.items() if checksum}

    def describe_norm(self, ranks: int) -> str:
        """Describe the BatchNorm policy, and any settings that suit so many ranks better. The text may be empty."""
        return self.objective.norm.describe(ranks) if self.objective else ""

    def precision(self, device: torch.device) -> str:
        return choose_precision(self.config.train.precision, device, self.networks.input_shape)

    def trainer(self, loader: DataLoader, runtime: Runtime) -> Trainer:
        assert self.objective is not None
        return Trainer(
            self.objective,
            loader,
            self.sampler,
            settings=self.config.train,
            runtime=runtime,
            precision=self.precision(runtime.device),
            pretrained=self.networks.pretrained,
        )

    def stages(self) -> list[Stage]:
        """Return the model's stages up to the encoder. The networks move to the CPU, in evaluation mode."""
        inputs = self.data.inputs
        networks = self.networks
        if isinstance(inputs, TableInputs):
            first: Stage = TableColumns(inputs.preprocessing)
        else:
            images = inputs.images
            # The model decodes an image straight to the network's size, or else first to the size of the training pack.
            is_resized_once = networks.has_frozen_backbone or images.library
            decode_size = inputs.size if is_resized_once else inputs.stored_size
            first = Squares(inputs.size, decode_size, bits=images.bits, crop=images.crop, library=images.library)
        backbone = [BackboneStage(networks.backbone.cpu().eval())] if networks.backbone else []
        return [first, *backbone, EncoderStage(networks.encoder.cpu().eval())]


def assemble(data: Dataset, config: Config, first_format: int = FORMAT) -> Components:
    """Build the components of a new model, with its weights drawn from `config.seed`.

    `first_format` is the format in which the run was begun. A run of an earlier format keeps that release's ways to
    read a network and to fit its targets.
    """
    as_published = migrations.reads_networks_as_published(first_format)
    with seeded(config.seed):
        networks = build_networks(config, data.inputs.shape, len(data.groups.names), as_published)
        if as_published:
            data = _as_taken_by(networks, data)
        steps = scheduled_steps(config.train, sampler_of(data, config).steps_per_epoch)
        tuned = networks.backbone if networks.tunes_backbone else None
        objective = Objective(networks.encoder, data, config, steps, tuned) if config.recipe.trains else None
    can_anchor = networks.untouched and networks.keeps_feature_space
    if objective and "anchor" in objective.targets and not can_anchor:
        raise UserError(
            "The term `anchor` needs a pretrained encoder of images, with no backbone before it and no head after it. "
            "Name one, as in model.encoder=facebook/dinov2-small. For a table or embeddings, use method=hide.",
            code="not-pretrained",
        )
    is_sampled = migrations.samples_statistics(first_format)
    return Components(data, config, _task_type(data, config), networks, objective, samples_statistics=is_sampled)


def reassemble(
    data: Dataset, config: Config, model: Model, checksum: str | None, untouched: Pretrained | None
) -> Components:
    """Return the components of a stored model, of which only the last stages are to be fitted again.

    `checksum` is that of the pretrained weights that the model started from, and `untouched` is that network, if the
    caller has it. A frozen backbone is its own untouched network.
    """
    if model.backbone and checksum and not config.tunes_backbone:
        untouched = Pretrained(model.backbone.encoder, checksum)
    if isinstance(model.first, Squares):
        data = data.for_network(model.first.size, model.first.library)
    networks = Networks(
        model.encoder, model.backbone, tunes_backbone=config.tunes_backbone, checksum=checksum, untouched=untouched
    )
    return Components(data, config, _task_type(data, config, model), networks, objective=None, is_stored=True)


def sampler_of(data: Dataset, config: Config, norm: NormPolicy | None = None, mixed: bool = False) -> BatchSampler:
    """Return the sampler of the training rows. With `mixed`, batches mix the groups whatever the config says.

    With a BatchNorm policy `norm`, a batch is shared out among the ranks as suits that policy, and else evenly.
    """
    rows = data.rows(Split.TRAIN)
    mode = "mixed" if mixed else config.train.batches
    rank_shares = norm.rank_shares if norm else shares
    return BatchSampler(rows, data.groups.codes[rows], config.train.batch_size, config.seed, mode, rank_shares)


def _as_taken_by(networks: Networks, data: Dataset) -> Dataset:
    """Return the dataset with its images at the first network's size, and read as that network's library reads them."""
    if not isinstance(data.inputs, ImageInputs):
        return data
    spec = networks.first.spec
    side = spec.input_shape[-1]
    if side != data.inputs.size:
        log.info("Images get %d px, since the network would ignore a border of %d px images.", side, data.inputs.size)
    return data.for_network(side, spec.library)


def _task_type(data: Dataset, config: Config, stored: Model | None = None) -> TaskType:
    """Return the config's task type. A `stored` model keeps the clusters, the width and the codes that it has."""
    if config.clusters:
        clusters = stored.find(Clusters) if stored else None
        return Clustering(data, config.cluster, config.seed, clusters, shows_images=config.eval.show_images)
    # The stored stages that cut the embedding to its width, and that round it to codes.
    sized = [stage for stage in stored.middle if isinstance(stage, Leading | Codes)] if stored else []
    quantising = Quantising(data, config) if config.quantises and not sized else None
    # Weights for a table can only be our own, even if the run that they came from is gone.
    has_table_weights = isinstance(data.inputs, TableInputs) and config.model.has_pretrained_encoder
    has_own_weights = bool(ancestors_of(config)) or has_table_weights
    is_trained = config.recipe.trains or has_own_weights
    return Probing(data, config.eval, config.seed, is_trained=is_trained, quantising=quantising, sized=sized)
