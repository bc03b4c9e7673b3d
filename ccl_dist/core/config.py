"""Every setting, with its type, default and meaning. docs/config.md is generated from this file."""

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


class DataConfig(Section):
    source: NameOrImportPath = "table"
    """The reader: `table`, `images`, `embeddings`, a built-in dataset, or [your own](extending.md)."""
    options: Options = Field(default={})
    """The arguments of your own reader, as in `data.options.year=2020`."""
    path: Free[Location | None] = None
    """A file, or a dataset's folder as downloaded, or its parent. Default: `$CCL_DATA`, else the cache."""
    sheet: Free[Locations] = Field(default=[])
    """A table with a row for each image, or for each row of .npy `embeddings`. Several are `[a.csv, b.csv]`."""
    file_column: str | None = None
    """The column that names the images, or in Parquet files holds them. Default: the one that does."""
    worksheet: str | None = None
    """Which worksheet of an Excel file to read, where several hold data."""
    encoding: Free[str | None] = None
    """Of a text file, such as `cp1252`. It is asked for where the file leaves it open."""
    sensitive: Evaluable[Names] = Field(default=[])
    """A column, a rule such as `age>25`, or a list of them, whose combinations are the groups. It may be none."""
    continuous: Evaluable[bool] = False
    """Whether the sensitive columns are amounts, such as age. Gaps are then reported over their quantile bins."""
    sensitive_as_input: bool = False
    """Whether a table's sensitive columns are also features."""
    label: Evaluable[Names] = Field(default=[])
    """Task columns or rules. Only probes and the `supervised` baseline see them."""
    positive: AfterTraining[str | dict[str, str] | None] = None
    """The positive class, or a map from task to class."""
    drop: Names = Field(default=[])
    """Columns that are no input."""
    keep: Evaluable[Names] = Field(default=[])
    """Columns to leave alone, though they look like an id, a split, a copy of the attribute or an outcome."""
    screen: bool = True
    """Whether to [screen](own-data.md#screening) your own data for people, copies and values that few people share."""
    categorical: Names = Field(default=[])
    """Columns to take as categories, though they look like numbers."""
    missing: Evaluable[Names] = Field(default=[])
    """More cell values that mean "missing", such as `-999`."""
    not_missing: Evaluable[Names] = Field(default=[])
    """Cell values that are real categories, such as `NA` or `None`."""
    blank_is_no: Evaluable[Names] = Field(default=[])
    """Columns of labels or attributes in which an empty cell means "no", and not "unknown"."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, where the file leaves it open (`1,234`)."""
    day_first: bool | None = None
    """Whether `01/02/2024` is in February, where the file leaves it open."""
    on_missing_sensitive: Evaluable[Literal["refuse", "drop", "keep"]] = "refuse"
    """What to do with a row whose sensitive value is missing. A kept one is contrasted with everyone."""
    known_fraction: Share = 1.0
    """For experiments: the share of training and validation rows that keep their sensitive value."""
    min_group_size: Count = 10
    """A group with fewer training rows trains as if its value were missing. It is still reported."""
    bins: Annotated[Natural, Field(le=256)] = 0
    """Tables: also encode each number as this many piecewise-linear ramps between its quantiles."""
    on_bad_image: Literal["refuse", "drop"] = "refuse"
    """What to do with a row whose image is absent or cannot be decoded."""
    purpose: Literal["probe", "cluster"] = "probe"
    """`cluster` holds no rows out and ends in clusters, not probes. Methods other than `cluster` then get k-means."""
    skew: Evaluable[Annotated[float, Field(ge=1)] | None] = None
    """For experiments: train where label and group agree this many times as often as not, and test on equal cells."""
    split_seed: Seed = 0
    """Draws the split, which `seed` never changes."""
    stable_split: bool = True
    """Whether a row [keeps its split](own-data.md#the-split) as others come and go. If not, the shares are exact."""
    split_column: str | None = None
    """Your own split: a column of `train`, `val` and `test`, or of 0, 1 and 2."""
    id_column: str | None = None
    """A person's id. Their rows stay in one split and are resampled together. Default: any that screening finds."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of rows held out for the test, where no split is given."""
    fold: Natural = 0
    """Which share of the rows is the test set. At `test_fraction` 0.2, folds 0 to 4 test each row once."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the remaining rows held out for validation, where no split names any. With `hide.max_dp`, 0.5."""
    image_size: Side = 64
    """The side of the images that the encoder sees."""
    crop: bool | None = None
    """Whether to cut images to their centre square. Default: only the built-in datasets'; yours are squeezed whole."""
    image_bits: Annotated[int, Field(ge=8, le=16)] | None = None
    """How many bits of 16-bit images are used, such as 12. Default: as many as the brightest pixel of all needs."""
    pack_size: Side | None = None
    """The side of the stored images. Default: `image_size`."""
    pack_format: Literal["auto", "raw", "jpeg"] = "auto"
    """`raw` is exact and fastest; `jpeg` (quality 90) is several times smaller. `auto` is raw up to 32 GB."""
    loader: Free[Literal["auto", "ffcv", "memmap"]] = "auto"
    """`auto` takes FFCV where it is installed."""
    cache_dir: Free[Location | None] = None
    """Where the image cache and downloads go. Default: `$CCL_CACHE`, else the user's cache folder."""
    local_cache: Free[str | None] = None
    """A folder on each node's own disk, such as `$TMPDIR`, to which the shards are copied while training goes on."""

    _former: Screening | None = None

    @property
    def former(self) -> Screening | None:
        """What screening found, if these are the settings of a run of an earlier format."""
        return self._former

    def as_formerly(self, found: Screening | None) -> Self:
        settings = self.model_copy()
        settings._former = found
        return settings

    @property
    def cache(self) -> Path:
        return self.cache_dir or Path(os.environ.get("CCL_CACHE") or user_cache_path("ccl-dist")).absolute()

    @property
    def content_settings(self) -> dict[str, Any]:
        """Those that decide which rows a dataset has, and not how or where its images are cached."""
        cached_as = {"image_size", "pack_size", "pack_format", "loader", "cache_dir", "local_cache"}
        return self.model_dump(mode="json", exclude=cached_as) | {"former": repr(self.former)}

    @property
    def holds_rows_out(self) -> bool:
        return self.purpose == "probe"

    @property
    def stored_size(self) -> int:
        return self.pack_size or self.image_size


class ViewsConfig(Section):
    plain_first: bool = False
    """Images: whether the first view is the image itself, so that only the second is drawn at random."""
    crop_scale: ShareRange = (0.08, 1.0)
    """Images: the least and greatest share of the area that a crop keeps."""
    crop_ratio: Range = (3 / 4, 4 / 3)
    """Images: the least and greatest width over height of a crop."""
    flip: Probability = 0.5
    """Images: the chance of a horizontal flip."""
    jitter: Probability = 0.8
    """Images: the chance of colour jitter, whose four strengths follow."""
    brightness: NonNegative = 0.4
    """The factor is drawn from 1 ± this."""
    contrast: NonNegative = 0.4
    """The factor is drawn from 1 ± this."""
    saturation: NonNegative = 0.4
    """The factor is drawn from 1 ± this."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The largest rotation about the grey axis, in turns."""
    greyscale: Probability = 0.0
    """Images: the chance of losing all colour."""
    blur: Probability = 0.0
    """Images: the chance of a Gaussian blur, with a kernel a tenth of the image wide."""
    blur_sigma: Range = (0.1, 2.0)
    """The least and greatest standard deviation of the blur, in pixels."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Images: the largest rotation, in degrees."""
    shear: NonNegative = 0.0
    """Images: the largest slant, as a slope."""
    zoom: Range = (1.0, 1.0)
    """Images: the least and greatest magnification, drawn for each axis. Below 1 the border is repeated."""
    shift: Probability = 0.0
    """Images: the largest translation, as a share of the side."""
    elastic: Probability = 0.0
    """Images: the standard deviation of a smooth random bend, as a share of the side."""
    gamma: Range = (1.0, 1.0)
    """Images: the least and greatest power that the pixels are raised to."""
    erase: Probability = 0.0
    """Images: the chance that a box, with sides of 20% to 50%, is filled with the top left corner's colour."""
    noise: NonNegative = 0.25
    """Tables: the standard deviation of the Gaussian noise added to each feature."""
    corruption: Probability = 0.0
    """Tables: the chance that a column takes its value from a random training row."""
    neighbours: Annotated[Natural, Field(le=200)] = 0
    """Tables: the second view starts from one of this many nearest training rows. It helps clustering."""


class ModelConfig(Section):
    encoder: NetworkName = "mlp"
    """A [pretrained network](adapting.md#naming-a-network), a built-in or timm architecture, or your own."""
    options: Options = Field(default={})
    """The arguments of your own encoder, as in `model.options.heads=4`."""
    weights: Free[str | None] = None
    """Pretrained weights: a hub name such as `timm/resnet50.a1_in1k`, a `.safetensors` file, a run or an export."""
    mean: tuple[float, float, float] | None = None
    """Images: what the network wants taken from each colour in [0, 1]. Default: what its weights were made with."""
    std: tuple[Positive, Positive, Positive] | None = None
    """Images: what each colour is then divided by."""
    backbone: NetworkName | None = None
    """A frozen model whose features the encoder takes, such as `facebook/dinov2-small` or `resnet50.a1_in1k`."""
    fine_tune: bool = False
    """Whether the backbone trains too, on image views, at a hundredth of `train.lr`. It wants a GPU."""
    train_blocks: Natural | None = None
    """How many of a pretrained network's last blocks train, with all that follows them. Default: the whole network."""
    lora_rank: Annotated[Count, Field(le=1024)] | None = None
    """The rank of LoRA adapters on every block that does not train itself. On its own, only the adapters train."""
    width: Count = 100
    """The units of each `mlp` layer, or the channels of the first convolution."""
    depth: Annotated[Count, Field(le=12)] = 3
    """The layers of the `mlp`, `convnet` or `layoutnet`."""
    projector_hidden: Count = 512
    """The units of the projector's hidden layer."""
    projector_dim: Count = 128
    """The size of the projector's output, which the loss sees."""

    @property
    def has_pretrained_encoder(self) -> bool:
        """Whether the encoder's name or `weights` point to stored weights. It loads none to find out."""
        if self.backbone or is_import_path(self.encoder):
            return bool(self.weights) and not self.backbone
        is_tag_or_path = "." in self.encoder or "/" in self.encoder
        is_folder = any(Path(self.encoder, file).is_file() for file in ("config.json", "model.json"))
        return bool(self.weights) or is_tag_or_path or is_folder

    @property
    def trains_a_part(self) -> bool:
        return self.train_blocks is not None or self.lora_rank is not None


class TermConfig(Section):
    """Any further key is an argument of the term."""

    model_config = ConfigDict(extra="allow")

    use: NameOrImportPath | None = None
    weight: NonNegative | None = None
    """With neither of the two, the entry only sets arguments of a term that the method has."""

    @model_validator(mode="before")
    @classmethod
    def _weigh_what_is_added(cls, entry: Any) -> Any:
        return (
            entry | {"weight": 1.0}
            if isinstance(entry, dict) and entry.get("use") and entry.get("weight") is None
            else entry
        )


class LossConfig(Section):
    temperature: Temperature = 0.25
    """Divides the cosine similarities."""
    objective: Bound = "infonce"
    """The bound that the contrastive methods maximise."""
    align: Distance = "mmd"
    """The distance between groups that `ccl-align` adds."""
    align_weight: NonNegative = 5.0
    """Its weight: more gives smaller gaps and costs accuracy."""
    reconstruction: NonNegative = 0.0
    """Tables: the weight of the squared error with which a linear map recovers the row from a view."""
    terms: dict[str, TermConfig] = Field(default={})
    """[Terms to add](extending.md) to the method's, by name. Each has a `weight`, and your own a path in `use`."""


class ClusterConfig(Section):
    k: Annotated[Count, Field(ge=2, le=1000)] | None = None
    """The number of clusters."""
    temperature: Annotated[float, Field(ge=0.01)] = 0.1
    """Divides the cosines to the centres. Fix it beforehand: a low one makes everyone confident, and `conf_diff` 0."""
    start: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """The share of the schedule that is pre-training, after which the three terms begin."""
    contrastive_weight: NonNegative = 1.0
    """The weight of the conditional contrastive loss after pre-training."""
    sinkhorn_weight: NonNegative = 1.0
    """The weight of the Sinkhorn divergence between the groups' soft assignments."""
    regulariser: Regulariser = "entropy"
    """What sharpens the assignments: their entropy, or Li et al.'s KL divergence."""
    regulariser_weight: NonNegative = 0.3
    """Its weight. Too much of it merges clusters."""
    align: bool = False
    """Whether to add the alignment of `ccl-align` throughout, with `loss.align` and `loss.align_weight`."""
    self_labelling: Annotated[Natural, Field(le=20)] = 0
    """Rounds, in the second half of pre-training, of learning the clusters after they are smoothed over neighbours."""
    pair_groups: bool = False
    """Whether the first round pairs up the groups' clusters, for groups that look nothing alike. Up to 20 clusters."""


class HideConfig(Section):
    strength: NonNegative = 1.0
    """How hard `adapt`, `distill`, `hide` and `adversarial` hide the attribute. More keeps less of the rest too."""
    dim: Annotated[Count, Field(le=256)] | Literal["auto"] = 16
    """The size of the embedding, for all of them but `adapt`. `auto` [fits it to a table](hiding.md#the-size)."""
    codes: Annotated[Count, Field(ge=2, le=8192)] | Literal["auto"] | None = None
    """The most distinct values that the embedding takes, so that an attacker cannot recognise single rows."""
    max_dp: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Certify that no classifier on the embedding has a larger dp. It then has as many codes as that allows."""

    @property
    def widths(self) -> tuple[int, ...]:
        """Those that the embedding may have, from the narrowest."""
        return (8, 16, 32) if self.dim == "auto" else (self.dim,)

    @property
    def outputs(self) -> int:
        """How many the encoder has."""
        return self.widths[-1]

    @property
    def is_chosen(self) -> bool:
        return "auto" in (self.dim, self.codes)

    @property
    def beyond_transport(self) -> float:
        """Up to a strength of 1, `distill` moves its targets. The rest weighs a penalty on the student."""
        return max(0.0, self.strength - 1)


class DistillConfig(Section):
    teacher: NetworkName = "facebook/dinov2-small"
    """The frozen model that `distill` learns from: anything that `model.backbone` takes."""
    teacher_size: Side = 112
    """The side of the images that the teacher sees."""


class TrainConfig(Section):
    epochs: Count | None = 100
    """Passes over the training rows. The schedule spans them. Unset, it spans `steps`, however many rows."""
    steps: Count | None = None
    """The schedule's length where `epochs` is unset. The warm-up then takes a tenth of it at most. Default: 1,500."""
    max_steps: Resumable[Count | None] = None
    """Stop after this many steps. The schedule stays as it is, so the run can be continued later."""
    batch_size: Annotated[Count, Field(ge=2)] = 256
    """Rows in the global batch, whatever the number of processes."""
    batches: Literal["mixed", "one-group"] = "mixed"
    """`mixed` masks the other groups' negatives; `one-group` fills each batch from one group."""
    chunk_size: Resumable[Annotated[Count, Field(ge=2)] | None] = None
    """Rows that each process encodes at a time, for batches too large for memory. The loss still sees all rows."""
    activation_checkpoints: Free[bool] = False
    """Whether each block's activations are computed again in the backward pass, which saves memory and costs time."""
    norm_rows: Annotated[Count, Field(ge=16)] | None = None
    """For many nodes: [BatchNorm](scaling.md#batchnorm) works within blocks of about so many rows."""
    optimizer: Literal["adam", "adamw", "sgd", "lars"] = "adam"
    """`adam` adds weight decay to the gradient, as the paper does; `adamw` decouples it."""
    lr: Positive = 1e-3
    """The peak learning rate."""
    pretrained_lr: Positive | None = None
    """That of pretrained weights. Default: your own `lr`, or else [a safe one](adapting.md#learning-rates)."""
    weight_decay: NonNegative = 1e-6
    """LARS exempts biases and normalisation weights."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """For `sgd` and `lars`."""
    clip_norm: Positive | None = None
    """A gradient that is longer than this is scaled down to it."""
    schedule: Literal["constant", "cosine"] = "constant"
    """The learning rate after the warm-up."""
    warmup_epochs: NonNegative = 0.0
    """Epochs over which the learning rate rises linearly."""
    device: Free[Literal["auto", "cpu", "cuda"]] = "auto"
    """`auto` takes a GPU where there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto`: bf16 or else fp16 on a GPU. On a CPU, bf16 if it is native and images have 32 px, else fp32."""
    compile: Free[bool] = False
    """Whether training compiles the encoder, and on a GPU the views too. The first steps then take minutes."""
    threads: Free[Count | None] = None
    """CPU threads for each process. Default: its share of the cores."""
    checkpoint_every: Free[Count] = 1000
    """Steps between checkpoints. A run also saves when it ends or is asked to stop."""
    log_every: Free[Count] = 50
    """Steps between TensorBoard points. A short run still gets twenty."""
    trackers: Free[Annotated[list[Literal["wandb", "mlflow"]], BeforeValidator(listed)]] = Field(default=[])
    """Which of Weights & Biases and MLflow get the settings, the curves and the final metrics, besides TensorBoard."""
    timeout: Free[Annotated[float, Field(ge=1)]] = 600.0
    """Seconds that a rank waits for a dead or stuck one before it ends the job."""
    max_requeues: Free[Natural] = 20
    """How often a SLURM job may put itself back in the queue."""


class EvalConfig(Section):
    probe: AfterTraining[Literal["linear", "mlp", "auto", "knn"]] = "linear"
    """The head on the frozen encoder: `mlp` has 512 hidden units, `auto` picks one of those two, `knn` votes."""
    label_fraction: Evaluable[Share] = 1.0
    """The share of labelled training rows that probes and `supervised` may use."""
    max_rows: AfterTraining[Annotated[Count, Field(ge=100)] | None] = None
    """The most training rows that a probe is fitted on, and validation rows. Default: 200,000, or 50,000 images."""
    balanced: AfterTraining[bool | Literal["cells"]] = False
    """Whether heads aim at balanced accuracy. With `cells`, every cell of label and group counts the same."""
    erase: AfterTraining[bool] = False
    """Whether to erase the attribute linearly (LEACE) from the embedding, before probes and in exports."""
    max_dp: AfterTraining[Probability | None] = None
    """A fairness constraint: take the most accurate head whose dp (demographic parity gap) is at most this."""
    max_eo: AfterTraining[Annotated[float, Field(ge=0, le=2)] | None] = None
    """The same for eo (equalised odds). Every limit that is set must hold."""
    max_eopp: AfterTraining[Probability | None] = None
    """The same for eopp (equal opportunity)."""
    min_impact_ratio: AfterTraining[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """The least that the lowest group's selection rate may be, as a share of the highest's."""
    min_recall: AfterTraining[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """The least true-positive rate that any group may have."""
    confidence: AfterTraining[Annotated[float, Field(ge=0.5, lt=1)] | None] = 0.95
    """With which the limits hold in the population. `null` only meets them on the given rows."""
    budget_groups: AfterTraining[Literal["intersections", "each"]] = "intersections"
    """For several attributes: whether the limits hold for their combinations, or for each on its own."""
    every: Free[Natural | None] = None
    """Steps between probes for TensorBoard's curves. Default: as often as 5% of the time allows. 0 is never."""
    leakage: AfterTraining[bool] = True
    """Whether attackers try to recover the attribute from the embedding, and from the inputs."""
    show_images: Free[bool] = False
    """Whether TensorBoard shows a few views, and a clustering's report some members. The run folder then holds them."""
    report: Free[bool] = True
    """Whether to write report.html at the end. `ccl report` can write it later."""

    @property
    def aim(self) -> str:
        """The metric that heads are chosen for."""
        return "balanced_accuracy" if self.balanced else "accuracy"

    @property
    def limits(self) -> dict[str, float]:
        limits = {"dp": self.max_dp, "eo": self.max_eo, "eopp": self.max_eopp, "impact_ratio": self.min_impact_ratio}
        limits["worst_recall"] = self.min_recall
        return {metric: limit for metric, limit in limits.items() if limit is not None}


class Config(Section):
    format: Free[Natural] = FORMAT
    """The version of the config format."""
    name: Free[str] = "run"
    """Names the experiment in reports and in the default `out`. Default: the preset's or file's name."""
    method: MethodName = "ccl"
    """What to train, or a baseline: see [methods.md](methods.md)."""
    seed: Seed = 0
    """Draws the initial weights, the batches and the views."""
    out: Free[Location | None] = None
    """The run folder. Default: `runs/<name>/<method>-seed<seed>`. The same command again resumes it."""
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
        return self.out or Path("runs", self.name, f"{self.method}-seed{self.seed}").absolute()

    @property
    def recipe(self) -> Method:
        """What `method` names."""
        return METHODS[self.method]

    @property
    def tunes_backbone(self) -> bool:
        """Whether the backbone trains. Under a method that trains nothing it stays frozen, even with `fine_tune`."""
        return self.model.fine_tune and self.recipe.trains

    @property
    def untrained_method(self) -> str:
        """The baseline that leaves this config's network as it starts."""
        return "frozen" if self.model.backbone or self.model.has_pretrained_encoder else "random"

    @property
    def clusters(self) -> bool:
        return self.data.purpose == "cluster"

    @property
    def quantises(self) -> bool:
        return "hide.max_dp" in self.recipe.used_keys and bool(
            self.hide.codes or self.hide.max_dp or self.hide.is_chosen
        )

    @property
    def may_see_labels(self) -> bool:
        terms = [term.use or name for name, term in self.loss.terms.items() if term.weight]
        return self.recipe.uses_labels or any(each not in TERMS or TERMS[each].uses_labels for each in terms)

    @property
    def import_paths(self) -> list[str]:
        """Of the user's own encoder and terms."""
        names = [self.model.encoder, *(term.use or "" for term in self.loss.terms.values() if term.weight)]
        return [name for name in names if is_import_path(name)]

    def value(self, key: str) -> Any:
        """That of a dotted key."""
        return reduce(getattr, key.split("."), self)

    def ignores(self, key: str) -> bool:
        """Whether `key` belongs to other methods, or qualifies a fairness constraint that is not set."""
        method = self.recipe
        if key in ("eval.confidence", "eval.budget_groups"):
            return not self.eval.limits and not (key == "eval.confidence" and self.quantises and self.hide.max_dp)
        if key in ("cluster.k", "cluster.temperature"):  # any method may end in k-means
            return not self.clusters
        if key == "train.steps":
            return self.train.epochs is not None
        if key.startswith("loss.terms"):
            entry = self.loss.terms.get(name := key.removeprefix("loss.terms.").partition(".")[0])
            return not method.trains or bool(entry and entry.weight is None and not method.has(name))
        added = (TERMS.get(term.use or name) for name, term in self.loss.terms.items() if method.trains and term.weight)
        return key in _METHOD_KEYS - method.used_keys - {key for term in added if term for key in term.keys.values()}

    @model_validator(mode="before")
    @classmethod
    def _imply_the_purpose(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and implies_clusters(settings.get("method")):
            return settings | {"data": dict(settings.get("data", {})) | {"purpose": "cluster"}}
        return settings

    @model_validator(mode="before")
    @classmethod
    def _hold_rows_out_to_judge(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and dict(settings.get("hide", {})).get("max_dp"):
            return settings | {"data": {"val_fraction": 0.5} | dict(settings.get("data", {}))}
        return settings

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        data, train = self.data, self.train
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
        if (data.fold + 1) * data.test_fraction > 1 + 1e-9:
            raise ValueError("data.fold lies past the last fold. Lower it, or data.test_fraction.")
        if data.continuous and self.loss.objective != "infonce":
            raise ValueError("data.continuous weighs the negatives of InfoNCE. Set loss.objective=infonce.")
        if self.eval.balanced == "cells" and self.eval.limits:
            raise ValueError("Fairness limits cannot aim at equal cells. Set eval.balanced=true, or unset them.")
        if self.eval.probe == "knn" and self.eval.limits:
            raise ValueError("Fairness limits need a probe that gives probabilities. Set eval.probe=linear or mlp.")
        if self.quantises and self.hide.max_dp and (self.clusters or self.eval.confidence is None):
            raise ValueError("hide.max_dp needs a confidence, and rows that are held out. Unset it, or set those.")
        if self.clusters:
            self._refuse_impossible_clustering()
        if both := set(data.missing) & set(data.not_missing):
            raise ValueError(f"{both.pop()!r} is in both data.missing and data.not_missing. Keep one.")
        for name, term in self.loss.terms.items():
            if (use := term.use or name) not in TERMS and not is_import_path(use):
                raise ValueError(
                    f"There is no term {use!r}. {did_you_mean(use, TERMS)} For your own, set "
                    f"loss.terms.{name}.use=FILE.py:CLASS."
                )
        return self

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
