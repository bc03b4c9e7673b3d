"""Every setting, with its type, default and meaning.

docs/config.md is generated from the fields' docstrings, so those are written for users. The marks `Free`, `Resumable`,
`Evaluable` and `AfterTraining` say when a stored run may take another value: see `fields.MayChange`.
"""

import os
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_cache_path
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from ccl_dist.core.errors import did_you_mean
from ccl_dist.core.fields import (
    AfterTraining,
    Bound,
    Count,
    Distance,
    Evaluable,
    Free,
    Location,
    Locations,
    MethodName,
    NameOrImportPath,
    Names,
    Natural,
    NetworkName,
    NonNegative,
    Options,
    Positive,
    Probability,
    Range,
    Regulariser,
    Resumable,
    Section,
    Seed,
    Share,
    ShareRange,
    Side,
    Temperature,
    listed,
)
from ccl_dist.core.methods import METHODS, TERMS, Method, implies_clusters
from ccl_dist.core.migrations import Screening
from ccl_dist.core.plugins import is_import_path
from ccl_dist.core.storage import FORMAT

_METHOD_KEYS = {key for method in METHODS.values() for key in method.used_keys}
"""The keys that belong to particular methods, and that the other methods ignore."""


class DataConfig(Section):
    """The `data.*` settings say where the rows come from, what the columns mean, and how rows are split and cached."""

    source: NameOrImportPath = "table"
    """The data is read by this reader: `table`, `images`, `embeddings`, the name of a built-in dataset, or [your
    own](extending.md).
    """
    options: Options = Field(default={})
    """These arguments are passed to your own reader, as in `data.options.year=2020`."""
    path: Free[Location | None] = None
    """The data lies in this file or folder. For a built-in dataset, give its folder as downloaded, or that folder's
    parent. The default is `$CCL_DATA`, or else the cache.
    """
    sheet: Free[Locations] = Field(default=[])
    """This table has a row for each image, or for each row of a .npy file of embeddings. Give several tables as
    `[a.csv, b.csv]`.
    """
    file_column: str | None = None
    """This column names the images, or in a Parquet file holds them. By default it is found from its content."""
    worksheet: str | None = None
    """This worksheet of an Excel file is read. Set it if several worksheets hold data."""
    encoding: Free[str | None] = None
    """A text file is read in this encoding, such as `cp1252`. You are asked for it if the file leaves it in doubt."""
    sensitive: Evaluable[Names] = Field(default=[])
    """The sensitive attribute is this column, or a rule such as `age>25`. With a list of them, each combination of
    values is a group. It may be left empty.
    """
    continuous: Evaluable[bool] = False
    """If true, the sensitive columns are amounts, such as age. Gaps are then reported between their quantile bins."""
    sensitive_as_input: bool = False
    """If true, a table's sensitive columns are also inputs of the model."""
    label: Evaluable[Names] = Field(default=[])
    """Each of these columns or rules is a task to predict. Only probes and supervised losses see the labels."""
    positive: AfterTraining[str | dict[str, str] | None] = None
    """This class counts as positive. For several tasks, give a map from each task to its class."""
    drop: Names = Field(default=[])
    """These columns are left out of the inputs."""
    keep: Evaluable[Names] = Field(default=[])
    """These columns are left alone, even if they look like an id, a split, a copy of the attribute or an outcome."""
    screen: bool = True
    """If true, your own data is [screened](own-data.md#screening) for people, for copies, and for values that few
    people share.
    """
    categorical: Names = Field(default=[])
    """These columns are taken as categories, even if they look like numbers."""
    missing: Evaluable[Names] = Field(default=[])
    """These cell values, such as `-999`, mean "missing", in addition to the usual ones."""
    not_missing: Evaluable[Names] = Field(default=[])
    """These cell values, such as `NA` or `None`, are real categories and do not mean "missing"."""
    blank_is_no: Evaluable[Names] = Field(default=[])
    """In these columns of labels or attributes, an empty cell means "no" and not "unknown"."""
    decimal: Literal["point", "comma"] | None = None
    """Numbers use this decimal mark. Set it if the file leaves the mark in doubt, as `1,234` does."""
    day_first: bool | None = None
    """If true, the date `01/02/2024` is in February. Set it if the file leaves the order in doubt."""
    on_missing_sensitive: Evaluable[Literal["refuse", "drop", "keep"]] = "refuse"
    """This says what happens to a row whose sensitive value is missing. A row that is kept is contrasted with the rows
    of all groups.
    """
    known_fraction: Share = 1.0
    """Only this share of the training and validation rows keep their sensitive value. It is meant for experiments."""
    min_group_size: Count = 10
    """A group with fewer training rows than this trains as if its sensitive value were missing. The group is still
    reported.
    """
    bins: Annotated[Natural, Field(le=256)] = 0
    """Each numeric column of a table is also encoded as this many piecewise-linear ramps between its quantiles."""
    on_bad_image: Literal["refuse", "drop"] = "refuse"
    """This says what happens to a row whose image is absent or cannot be decoded."""
    purpose: Literal["probe", "cluster"] = "probe"
    """With `probe`, a run ends in probes that are scored on held-out rows. With `cluster`, it holds no rows out and
    ends in clusters, which k-means finds unless the method is `cluster`.
    """
    skew: Evaluable[Annotated[float, Field(ge=1)] | None] = None
    """The training rows are resampled so that label and group agree this many times as often as they disagree. In the
    test rows, all combinations of label and group are equally common. It is meant for experiments.
    """
    split_seed: Seed = 0
    """This seed draws the split into training, validation and test rows. The run's own `seed` never changes the split.
    """
    stable_split: bool = True
    """If true, a row [keeps its split](own-data.md#the-split) when other rows are added or removed. If false, the
    shares of the split are exact.
    """
    split_column: str | None = None
    """This column holds your own split, as the words `train`, `val` and `test`, or as 0, 1 and 2."""
    id_column: str | None = None
    """This column holds a person's id. One person's rows stay in one part of the split, and are resampled together. By
    default, any id that screening finds is used.
    """
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """This share of the rows is held out for the test, unless the data has a split of its own."""
    fold: Natural = 0
    """This picks which share of the rows is the test set. With a `test_fraction` of 0.2, folds 0 to 4 test each row
    once.
    """
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """This share of the rows outside the test set is held out for validation, unless the data's own split names
    validation rows. With `hide.max_dp`, the default is 0.5.
    """
    image_size: Side = 64
    """The encoder sees square images with a side of this many pixels."""
    crop: bool | None = None
    """If true, images are cut to their centre square; if false, they are squeezed whole. By default, only the images of
    built-in datasets are cut.
    """
    image_bits: Annotated[int, Field(ge=8, le=16)] | None = None
    """Your 16-bit images use this many of their bits, such as 12. The default is as many as the brightest pixel of all
    the images needs.
    """
    pack_size: Side | None = None
    """Images are stored in the cache with a side of this many pixels. The default is `image_size`."""
    pack_format: Literal["auto", "raw", "jpeg"] = "auto"
    """Images are stored in the cache in this format. `raw` is exact and fastest, and `jpeg` (at quality 90) is several
    times smaller. `auto` takes `raw` for up to 32 GB.
    """
    loader: Free[Literal["auto", "ffcv", "memmap"]] = "auto"
    """Cached images are loaded by the FFCV library (`ffcv`) or from memory-mapped files (`memmap`). `auto` takes FFCV
    where it is installed.
    """
    cache_dir: Free[Location | None] = None
    """The image cache and downloads go into this folder. The default is `$CCL_CACHE`, or else the user's cache folder.
    """
    local_cache: Free[str | None] = None
    """The cache's shards are copied to this folder on each node's own disk, such as `$TMPDIR`, while training goes on.
    """

    _former: Screening | None = None

    @property
    def former(self) -> Screening | None:
        """What screening found in a run of an earlier format, if these are that run's settings. Otherwise None.

        `migrations.data_as_read` sets it, so that such a run reads and splits its data as it first did.
        """
        return self._former

    def as_formerly(self, screening: Screening | None) -> Self:
        """Return a copy of these settings whose `former` is `screening`."""
        settings = self.model_copy()
        settings._former = screening
        return settings

    @property
    def cache(self) -> Path:
        """The cache's folder, with the defaults of `cache_dir` applied."""
        return self.cache_dir or Path(os.environ.get("CCL_CACHE") or user_cache_path("ccl-dist")).absolute()

    @property
    def content_settings(self) -> dict[str, Any]:
        """The settings that decide which rows a dataset has, without those that say how its images are cached."""
        cache_keys = {"image_size", "pack_size", "pack_format", "loader", "cache_dir", "local_cache"}
        return self.model_dump(mode="json", exclude=cache_keys) | {"former": repr(self.former)}

    @property
    def holds_rows_out(self) -> bool:
        """Whether there are validation and test rows. A clustering trains on all rows."""
        return self.purpose == "probe"

    @property
    def stored_size(self) -> int:
        """The side of the images in the cache, in pixels."""
        return self.pack_size or self.image_size


class ViewsConfig(Section):
    """The `views.*` settings say how the two random views of an image, or of a table's row, are drawn."""

    plain_first: bool = False
    """If true, an image's first view is the image itself, and only its second view is drawn at random."""
    crop_scale: ShareRange = (0.08, 1.0)
    """A random crop keeps a share of the image's area between these two bounds."""
    crop_ratio: Range = (3 / 4, 4 / 3)
    """A random crop's width over its height lies between these two bounds."""
    flip: Probability = 0.5
    """An image is flipped horizontally with this probability."""
    jitter: Probability = 0.8
    """An image's colours are jittered with this probability. The next four settings give the strengths."""
    brightness: NonNegative = 0.4
    """Colour jitter scales the brightness by a factor that differs from 1 by at most this much."""
    contrast: NonNegative = 0.4
    """Colour jitter scales the contrast by a factor that differs from 1 by at most this much."""
    saturation: NonNegative = 0.4
    """Colour jitter scales the saturation by a factor that differs from 1 by at most this much."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Colour jitter rotates the colours about the grey axis by at most this share of a full turn."""
    greyscale: Probability = 0.0
    """An image loses all its colour with this probability."""
    blur: Probability = 0.0
    """An image gets a Gaussian blur with this probability. The kernel is a tenth as wide as the image."""
    blur_sigma: Range = (0.1, 2.0)
    """The blur's standard deviation, in pixels, lies between these two bounds."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    """An image is rotated by at most this many degrees."""
    shear: NonNegative = 0.0
    """An image is slanted by at most this slope."""
    zoom: Range = (1.0, 1.0)
    """Each axis of an image is magnified by a factor between these two bounds. Below 1, the border is repeated."""
    shift: Probability = 0.0
    """An image is shifted by at most this share of its side."""
    elastic: Probability = 0.0
    """An image gets a smooth random bend, whose standard deviation is this share of its side."""
    gamma: Range = (1.0, 1.0)
    """An image's pixel values are raised to a power between these two bounds."""
    erase: Probability = 0.0
    """With this probability, a box in the image is filled with the colour of the top left corner. The box's sides are
    20% to 50% of the image's.
    """
    noise: NonNegative = 0.25
    """Gaussian noise with this standard deviation is added to each feature of a table's row."""
    corruption: Probability = 0.0
    """With this probability, a column of a table's row takes its value from a random training row."""
    neighbours: Annotated[Natural, Field(le=200)] = 0
    """The second view of a table's row starts from one of this many nearest training rows. That helps clustering."""


class ModelConfig(Section):
    """The `model.*` settings name the networks, their weights, and the parts of them that train."""

    encoder: NetworkName = "mlp"
    """The encoder is a [pretrained network](adapting.md#naming-a-network), a built-in or timm architecture, or your
    own. The built-in `mlp` is a multilayer perceptron.
    """
    options: Options = Field(default={})
    """These arguments are passed to your own encoder, as in `model.options.heads=4`."""
    weights: Free[str | None] = None
    """The network starts from these pretrained weights: a hub name such as `timm/resnet50.a1_in1k`, a `.safetensors`
    file, a run or an export.
    """
    mean: tuple[float, float, float] | None = None
    """These three values are subtracted from an image's red, green and blue, which run from 0 to 1. The default is what
    the network's weights were made with.
    """
    std: tuple[Positive, Positive, Positive] | None = None
    """An image's red, green and blue are divided by these three values, after `model.mean` is subtracted."""
    backbone: NetworkName | None = None
    """The encoder takes the features of this frozen network as its input, such as `facebook/dinov2-small` or
    `resnet50.a1_in1k`.
    """
    fine_tune: bool = False
    """If true, the backbone trains too, on views of the images, at a hundredth of `train.lr`. That is slow without a
    GPU.
    """
    train_blocks: Natural | None = None
    """Only this many of a pretrained network's last blocks train, with whatever follows them. By default, the whole
    network trains.
    """
    lora_rank: Annotated[Count, Field(le=1024)] | None = None
    """Every block that does not train gets low-rank adapters (LoRA) of this rank. Without `train_blocks`, only the
    adapters train.
    """
    width: Count = 100
    """Each layer of the `mlp` has this many units. In a convolutional encoder, the first layer has this many channels.
    """
    depth: Annotated[Count, Field(le=12)] = 3
    """The `mlp`, `convnet` or `layoutnet` has this many layers."""
    projector_hidden: Count = 512
    """The projector's hidden layer has this many units."""
    projector_dim: Count = 128
    """The projector's output, which the loss sees, has this many dimensions."""

    @property
    def has_pretrained_encoder(self) -> bool:
        """Whether the encoder's name or `weights` point to stored weights. No weights are loaded to find out."""
        if self.backbone:
            return False
        if is_import_path(self.encoder):
            return bool(self.weights)
        is_tag_or_path = "." in self.encoder or "/" in self.encoder  # as resnet50.a1_in1k, or facebook/dinov2-small
        is_folder = any(Path(self.encoder, file).is_file() for file in ("config.json", "model.json"))
        return bool(self.weights) or is_tag_or_path or is_folder

    @property
    def trains_a_part(self) -> bool:
        """Whether only some blocks, or only adapters, of a pretrained network train."""
        return self.train_blocks is not None or self.lora_rank is not None


class TermConfig(Section):
    """One entry of `loss.terms`. Any key besides `use` and `weight` is an argument of the term.

    An entry with neither of those two adds no term. It only sets arguments of a term that the method has.
    """

    model_config = ConfigDict(extra="allow")

    use: NameOrImportPath | None = None
    """The term is this built-in one, or the class at this import path. The default is the entry's name."""
    weight: NonNegative | None = None
    """The term is added to the loss with this weight. With `use`, the default is 1."""

    @model_validator(mode="before")
    @classmethod
    def _give_an_added_term_a_weight(cls, entry: Any) -> Any:
        """Give the weight 1 to an entry that has `use` and no weight."""
        if isinstance(entry, dict) and entry.get("use") and entry.get("weight") is None:
            return entry | {"weight": 1.0}
        return entry


class LossConfig(Section):
    """The `loss.*` settings tune a method's terms, and add others."""

    temperature: Temperature = 0.25
    """The contrastive loss divides the cosine similarities by this temperature."""
    objective: Bound = "infonce"
    """The contrastive methods maximise this bound. `infonce` is the usual contrastive loss, a softmax over the
    negatives.
    """
    align: Distance = "mmd"
    """Alignment penalises this distance between the groups: the maximum mean discrepancy (`mmd`) or the Sinkhorn
    divergence.
    """
    align_weight: NonNegative = 5.0
    """The alignment term of `ccl-align` has this weight. More gives smaller gaps, and costs accuracy."""
    reconstruction: NonNegative = 0.0
    """A linear map learns to recover a table's row from a view, and its squared error has this weight in the loss."""
    terms: dict[str, TermConfig] = Field(default={})
    """These [terms](extending.md) are added to the method's own, by name. Each has a `weight`, and a term of your own
    has its import path in `use`.
    """


class ClusterConfig(Section):
    """The `cluster.*` settings belong to runs that end in clusters."""

    k: Annotated[Count, Field(ge=2, le=1000)] | None = None
    """The rows are put into this many clusters."""
    temperature: Annotated[float, Field(ge=0.01)] = 0.1
    """A row's cosines to the cluster centres are divided by this temperature. Fix it beforehand: a low one makes every
    row confident, and so takes the groups' gap in confidence (`conf_diff`) to 0.
    """
    start: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """Pre-training takes this share of the schedule. After it, the contrastive loss, the Sinkhorn divergence and the
    regulariser train the clusters.
    """
    contrastive_weight: NonNegative = 1.0
    """The conditional contrastive loss has this weight after pre-training."""
    sinkhorn_weight: NonNegative = 1.0
    """The Sinkhorn divergence between the groups' soft assignments has this weight."""
    regulariser: Regulariser = "entropy"
    """This term sharpens the assignments: their entropy, or the Kullback-Leibler divergence (`kl`) of Li et al."""
    regulariser_weight: NonNegative = 0.3
    """The regulariser has this weight. Too much of it merges clusters."""
    align: bool = False
    """If true, the alignment term of `ccl-align` is added throughout, as `loss.align` and `loss.align_weight` set it.
    """
    self_labelling: Annotated[Natural, Field(le=20)] = 0
    """The second half of pre-training has this many rounds of self-labelling. In each, the clusters are smoothed over
    neighbouring rows, and the encoder learns them.
    """
    pair_groups: bool = False
    """If true, the first round of self-labelling pairs up the clusters of the different groups. It is for groups that
    look nothing alike, and for up to 20 clusters.
    """


class HideConfig(Section):
    """The `hide.*` settings belong to the methods that remove the attribute from an embedding."""

    strength: NonNegative = 1.0
    """The methods `adapt`, `distill`, `hide` and `adversarial` hide the attribute with this strength. A greater
    strength also keeps less of everything else.
    """
    dim: Annotated[Count, Field(le=256)] | Literal["auto"] = 16
    """The embedding of `distill`, `hide` and `adversarial` has this many dimensions. `auto` [chooses them for each
    table](hiding.md#the-size).
    """
    codes: Annotated[Count, Field(ge=2, le=8192)] | Literal["auto"] | None = None
    """The embedding takes at most this many distinct values, called codes, so that an attacker cannot recognise single
    rows. `auto` chooses their number for each table.
    """
    max_dp: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The run certifies that no classifier on the embedding has a larger gap in demographic parity than this. The
    embedding then has as many codes as the limit allows.
    """

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of dimensions that the embedding may have, from the narrowest."""
        return (8, 16, 32) if self.dim == "auto" else (self.dim,)

    @property
    def outputs(self) -> int:
        """The number of the encoder's outputs, which is the widest of `widths`."""
        return self.widths[-1]

    @property
    def is_chosen(self) -> bool:
        """Whether the embedding's width or its number of codes is chosen after training."""
        return "auto" in (self.dim, self.codes)

    @property
    def beyond_transport(self) -> float:
        """The part of `strength` above 1.

        `distill` spends a strength of up to 1 on transport: it moves the teacher's features, which the student aims
        at, so that the groups look alike. The rest is a factor in the weight of its `dependence` term.
        """
        return max(0.0, self.strength - 1)


class DistillConfig(Section):
    """The `distill.*` settings describe the teacher of `method=distill`."""

    teacher: NetworkName = "facebook/dinov2-small"
    """The method `distill` learns from this frozen network. It takes the same names as `model.backbone`."""
    teacher_size: Side = 112
    """The teacher sees square images with a side of this many pixels."""


class TrainConfig(Section):
    """The `train.*` settings cover the schedule, the optimiser, the hardware, checkpoints and logging."""

    epochs: Count | None = 100
    """The schedule spans this many passes over the training rows. If this is unset, it spans `steps`, however many rows
    there are.
    """
    steps: Count | None = None
    """The schedule spans this many steps if `epochs` is unset. The warm-up then takes at most a tenth of them. The
    default is 1,500.
    """
    max_steps: Resumable[Count | None] = None
    """Training stops after this many steps. The schedule stays as it is, so the run can be continued later."""
    batch_size: Annotated[Count, Field(ge=2)] = 256
    """A batch has this many rows over all processes together, however many processes there are."""
    batches: Literal["mixed", "one-group"] = "mixed"
    """With `mixed`, a batch holds all groups, and the loss masks the negatives of other groups. With `one-group`, each
    batch comes from a single group.
    """
    chunk_size: Resumable[Annotated[Count, Field(ge=2)] | None] = None
    """Each process encodes this many rows at a time, for batches that are too large for its memory. The loss still sees
    all rows.
    """
    activation_checkpoints: Free[bool] = False
    """If true, each block's activations are computed again in the backward pass. That saves memory and costs time."""
    norm_rows: Annotated[Count, Field(ge=16)] | None = None
    """[Batch normalisation](scaling.md#batchnorm) takes its statistics within blocks of about this many rows. It is
    meant for many nodes.
    """
    optimizer: Literal["adam", "adamw", "sgd", "lars"] = "adam"
    """Training uses this optimiser. `adam` adds weight decay to the gradient, as the paper does, and `adamw` decouples
    it. `sgd` is stochastic gradient descent, and `lars` adds layer-wise adaptive rate scaling to that.
    """
    lr: Positive = 1e-3
    """This is the peak learning rate."""
    pretrained_lr: Positive | None = None
    """Pretrained weights have this learning rate. The default is `lr` if you set that yourself, and otherwise [a safe
    rate](adapting.md#learning-rates).
    """
    weight_decay: NonNegative = 1e-6
    """This is the strength of the weight decay. The optimiser `lars` exempts biases and normalisation weights."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The optimisers `sgd` and `lars` have this momentum."""
    clip_norm: Positive | None = None
    """A gradient whose norm is larger than this is scaled down to it."""
    schedule: Literal["constant", "cosine"] = "constant"
    """The learning rate follows this curve after the warm-up."""
    warmup_epochs: NonNegative = 0.0
    """The learning rate rises linearly over this many epochs at the start."""
    device: Free[Literal["auto", "cpu", "cuda"]] = "auto"
    """Training runs on this kind of device. `auto` takes a GPU where there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The networks compute in 32-bit floats (`fp32`), 16-bit floats (`fp16`) or bfloat16 (`bf16`). On a GPU, `auto`
    takes `bf16` if it is supported, and otherwise `fp16`. On a CPU, `auto` takes `bf16` if it is native and the images
    have a side of 32 pixels or more, and otherwise `fp32`.
    """
    compile: Free[bool] = False
    """If true, the encoder is compiled for training, and on a GPU so are the views. The first steps then take minutes.
    """
    threads: Free[Count | None] = None
    """Each process uses this many CPU threads. The default is its share of the cores."""
    checkpoint_every: Free[Count] = 1000
    """A checkpoint is saved at this interval, in steps. A run also saves one when it ends or is asked to stop."""
    log_every: Free[Count] = 50
    """TensorBoard's curves get a point at this interval, in steps. A short run still gets twenty points."""
    trackers: Free[Annotated[list[Literal["wandb", "mlflow"]], BeforeValidator(listed)]] = Field(default=[])
    """The settings, the curves and the final metrics go to these trackers as well as to TensorBoard: `wandb` for
    Weights & Biases, and `mlflow` for MLflow.
    """
    timeout: Free[Annotated[float, Field(ge=1)]] = 600.0
    """A process waits this many seconds for a dead or stuck one, and then ends the job."""
    max_requeues: Free[Natural] = 20
    """A job on a SLURM cluster may put itself back in the queue this many times."""


class EvalConfig(Section):
    """The `eval.*` settings cover what follows training: probes, fairness limits, attackers and the report."""

    probe: AfterTraining[Literal["linear", "mlp", "auto", "knn"]] = "linear"
    """This kind of head is fitted on the frozen encoder. `mlp` is a multilayer perceptron with 512 hidden units, `auto`
    picks `linear` or `mlp`, and `knn` lets the nearest neighbours vote.
    """
    label_fraction: Evaluable[Share] = 1.0
    """Probes and supervised losses may use this share of the labelled training rows."""
    max_rows: AfterTraining[Annotated[Count, Field(ge=100)] | None] = None
    """A probe uses at most this many training rows, and at most as many validation rows. The default is 200,000 rows of
    a table, or 50,000 images.
    """
    balanced: AfterTraining[bool | Literal["cells"]] = False
    """If true, heads aim at balanced accuracy. With `cells`, every combination of label and group counts the same."""
    erase: AfterTraining[bool] = False
    """If true, the attribute is removed from the embedding by least-squares concept erasure (LEACE), before the probes
    and in exports.
    """
    max_dp: AfterTraining[Probability | None] = None
    """The run takes the most accurate head whose gap in demographic parity is at most this. If several limits are set,
    all of them must hold.
    """
    max_eo: AfterTraining[Annotated[float, Field(ge=0, le=2)] | None] = None
    """The head's gap in equalised odds may be at most this. That is the gap in the true-positive rate plus the gap in
    the false-positive rate.
    """
    max_eopp: AfterTraining[Probability | None] = None
    """The head's gap in equal opportunity, which is the gap in the true-positive rate, may be at most this."""
    min_impact_ratio: AfterTraining[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """The lowest group's share of positive predictions must be at least this fraction of the highest group's."""
    min_recall: AfterTraining[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """Every group's true-positive rate must be at least this."""
    confidence: AfterTraining[Annotated[float, Field(ge=0.5, lt=1)] | None] = 0.95
    """The limits hold in the population with this confidence. With `null`, they are met only on the given rows."""
    budget_groups: AfterTraining[Literal["intersections", "each"]] = "intersections"
    """With several attributes, the limits hold between their combinations (`intersections`), or for each attribute on
    its own (`each`).
    """
    every: Free[Natural | None] = None
    """A probe is fitted for TensorBoard's curves at this interval, in steps, and 0 means never. The default is as often
    as 5% of the time allows.
    """
    leakage: AfterTraining[bool] = True
    """If true, attackers try to recover the attribute from the embedding, and from the inputs."""
    show_images: Free[bool] = False
    """If true, TensorBoard shows a few views, and a clustering's report shows some members of each cluster. The run
    folder then holds those images.
    """
    report: Free[bool] = True
    """If true, report.html is written at the end of the run. Otherwise `ccl report` can write it later."""

    @property
    def aim(self) -> str:
        """The name of the metric that heads are chosen to maximise."""
        return "balanced_accuracy" if self.balanced else "accuracy"

    @property
    def limits(self) -> dict[str, float]:
        """The fairness limits that are set, by the name of their metric."""
        limits = {
            "dp": self.max_dp,
            "eo": self.max_eo,
            "eopp": self.max_eopp,
            "impact_ratio": self.min_impact_ratio,
            "worst_recall": self.min_recall,
        }
        return {metric: limit for metric, limit in limits.items() if limit is not None}


class Config(Section):
    """All the settings of one run. `config_files.py` builds one from a preset or a file, and from overrides."""

    format: Free[Natural] = FORMAT
    """The config is written in this version of the format."""
    name: Free[str] = "run"
    """The experiment has this name in reports and in the default `out`. The default is the name of the preset or file.
    """
    method: MethodName = "ccl"
    """The run trains this [method](methods.md), or scores this baseline."""
    seed: Seed = 0
    """This seed draws the initial weights, the batches and the views."""
    out: Free[Location | None] = None
    """The run is written to this folder, and the same command resumes it there. The default is
    `runs/<name>/<method>-seed<seed>`.
    """
    data: DataConfig = DataConfig()
    views: ViewsConfig = ViewsConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    cluster: ClusterConfig = ClusterConfig()
    hide: HideConfig = HideConfig()
    distill: DistillConfig = DistillConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def folder(self) -> Path:
        """The run's folder: `out`, or its default."""
        return self.out or Path("runs", self.name, f"{self.method}-seed{self.seed}").absolute()

    @property
    def recipe(self) -> Method:
        """The `Method` that the setting `method` names."""
        return METHODS[self.method]

    @property
    def tunes_backbone(self) -> bool:
        """Whether the backbone trains. Under a method that trains nothing it stays frozen, even with `fine_tune`."""
        return self.model.fine_tune and self.recipe.trains

    @property
    def untrained_method(self) -> str:
        """The name of the baseline method that leaves this config's network untrained."""
        return "frozen" if self.model.backbone or self.model.has_pretrained_encoder else "random"

    @property
    def clusters(self) -> bool:
        """Whether the run ends in clusters, and not in probes."""
        return self.data.purpose == "cluster"

    @property
    def quantises(self) -> bool:
        """Whether the embedding may be narrowed, or rounded to codes, after training."""
        is_asked_for = bool(self.hide.codes or self.hide.max_dp or self.hide.is_chosen)
        return is_asked_for and "hide.max_dp" in self.recipe.used_keys

    @property
    def _certifies_embedding(self) -> bool:
        """Whether `hide.max_dp` is set, and the method is one that reads it."""
        return self.quantises and bool(self.hide.max_dp)

    @property
    def _added_terms(self) -> list[str]:
        """The built-in name or the import path of each term that `loss.terms` gives a weight."""
        return [term.use or name for name, term in self.loss.terms.items() if term.weight]

    @property
    def may_see_labels(self) -> bool:
        """Whether training may use labels. A user's own term is assumed to."""
        if self.recipe.uses_labels:
            return True
        return any(name not in TERMS or TERMS[name].uses_labels for name in self._added_terms)

    @property
    def import_paths(self) -> list[str]:
        """The import paths, such as `file.py:Name`, of the user's own encoder and terms."""
        names = [self.model.encoder, *(term.use or "" for term in self.loss.terms.values() if term.weight)]
        return [name for name in names if is_import_path(name)]

    def value(self, key: str) -> Any:
        """Return the value of a dotted key, such as `train.lr`."""
        return reduce(getattr, key.split("."), self)

    def ignores(self, key: str) -> bool:
        """Whether `key` has no effect on this run, as when it belongs to other methods."""
        if key == "eval.confidence":
            return not self.eval.limits and not self._certifies_embedding
        if key == "eval.budget_groups":
            return not self.eval.limits
        if key in ("cluster.k", "cluster.temperature"):  # any method may end in k-means
            return not self.clusters
        if key == "train.steps":
            return self.train.epochs is not None
        if key.startswith("loss.terms"):
            return self._ignores_term(term_of_key(key))
        return key in _METHOD_KEYS and key not in self._used_method_keys()

    def _ignores_term(self, name: str) -> bool:
        """Whether the entry `name` of `loss.terms` has no effect."""
        if not self.recipe.trains:
            return True
        entry = self.loss.terms.get(name)
        only_sets_arguments = entry is not None and entry.weight is None
        return only_sets_arguments and not self.recipe.has(name)

    def _used_method_keys(self) -> set[str]:
        """Return the keys that the method reads, and those that the added built-in terms read."""
        keys = self.recipe.used_keys
        if self.recipe.trains:
            for name in self._added_terms:
                if name in TERMS:
                    keys.update(TERMS[name].keys.values())
        return keys

    @model_validator(mode="before")
    @classmethod
    def _imply_the_purpose(cls, settings: Any) -> Any:
        """Force `data.purpose=cluster` under a method that learns clusters."""
        if isinstance(settings, dict) and implies_clusters(settings.get("method")):
            data = dict(settings.get("data", {}))
            return settings | {"data": data | {"purpose": "cluster"}}
        return settings

    @model_validator(mode="before")
    @classmethod
    def _hold_rows_out_for_certification(cls, settings: Any) -> Any:
        """Under `hide.max_dp`, raise the default share of validation rows, since the certificate needs many."""
        if isinstance(settings, dict) and dict(settings.get("hide", {})).get("max_dp"):
            data = dict(settings.get("data", {}))
            return settings | {"data": {"val_fraction": 0.5} | data}
        return settings

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        data = self.data
        train = self.train
        if data.stored_size < data.image_size:
            raise ValueError("data.pack_size is smaller than data.image_size. Raise it, or leave it unset.")
        if self.model.fine_tune and (not self.model.backbone or train.batches != "mixed" or self.method == "cluster"):
            raise ValueError("model.fine_tune needs model.backbone, mixed batches and a method other than cluster.")
        if self.recipe.has("distillation") and self.model.backbone:
            raise ValueError("A student sees the images themselves. Unset model.backbone, and set distill.teacher.")
        if self.recipe.has("anchor") and self.model.backbone:
            raise ValueError("method=adapt trains the encoder itself. Move model.backbone's name to model.encoder.")
        if self.model.train_blocks == 0 and not self.model.lora_rank:
            raise ValueError("With model.train_blocks=0 nothing would train. Raise it, or set model.lora_rank.")
        if train.epochs and train.warmup_epochs > train.epochs:
            raise ValueError("train.warmup_epochs is more than train.epochs. Shorten the warm-up.")
        end_of_fold = (data.fold + 1) * data.test_fraction  # as a share of all rows
        if end_of_fold > 1 + 1e-9:
            raise ValueError("data.fold lies past the last fold. Lower it, or data.test_fraction.")
        if data.continuous and self.loss.objective != "infonce":
            raise ValueError("data.continuous weighs the negatives of InfoNCE. Set loss.objective=infonce.")
        if self.eval.balanced == "cells" and self.eval.limits:
            raise ValueError("Fairness limits cannot aim at equal cells. Set eval.balanced=true, or unset them.")
        if self.eval.probe == "knn" and self.eval.limits:
            raise ValueError("Fairness limits need a probe that gives probabilities. Set eval.probe=linear or mlp.")
        if self._certifies_embedding and (self.clusters or self.eval.confidence is None):
            raise ValueError("hide.max_dp needs a confidence, and rows that are held out. Unset it, or set those.")
        if self.clusters:
            self._refuse_impossible_clustering()
        in_both = set(data.missing) & set(data.not_missing)
        if in_both:
            raise ValueError(f"{in_both.pop()!r} is in both data.missing and data.not_missing. Keep one.")
        self._refuse_unknown_terms()
        return self

    def _refuse_unknown_terms(self) -> None:
        for name, term in self.loss.terms.items():
            use = term.use or name
            if use not in TERMS and not is_import_path(use):
                raise ValueError(
                    f"There is no term {use!r}. {did_you_mean(use, TERMS)} For your own, set "
                    f"loss.terms.{name}.use=FILE.py:CLASS."
                )

    def _refuse_impossible_clustering(self) -> None:
        if self.cluster.k is None:
            raise ValueError("cluster.k is not set. Give the number of clusters, as in cluster.k=5.")
        if self.cluster.pair_groups and (self.cluster.k > 20 or not self.cluster.self_labelling):
            raise ValueError("cluster.pair_groups needs cluster.k up to 20, and cluster.self_labelling. Set both.")
        if self.cluster.self_labelling and not self.cluster.start:
            raise ValueError("cluster.self_labelling is part of pre-training. Raise cluster.start above 0.")
        if self.recipe.uses_labels:
            raise ValueError(f"method={self.method} would see the labels that score the clusters. Choose another.")
        if self.data.skew:
            raise ValueError("data.skew is for runs that hold rows out, and a clustering holds none. Unset it.")
        if self.eval.limits or self.eval.erase or self.eval.every:
            raise ValueError("A clustering has no probe. Unset any fairness limit, eval.erase and eval.every.")


def term_of_key(key: str) -> str:
    """Return the NAME in a key of the form `loss.terms.NAME.ARGUMENT`."""
    return key.removeprefix("loss.terms.").partition(".")[0]
