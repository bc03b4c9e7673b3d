"""The three steps between assembling a model and training it: prepare the data, initialise, and build the loader.

A "product" is something that the cache holds for every image: a `Pack` of its pixels, or an `Extraction` of a
pretrained network's features. A "target" is a vector for each row that a term aims at: see methods/targets.py.
`data.conditions` are the groups as training sees them, where a rare group counts as not known.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ccl_dist.core.arrays import Computed, Ints, Rows
from ccl_dist.core.methods import Target
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.dataset import ImageInputs, TableInputs
from ccl_dist.data.features import Extraction
from ccl_dist.data.image_views import ImageViews
from ccl_dist.data.loader import ArrayReader, DataLoader, Reader
from ccl_dist.data.packs import Pack
from ccl_dist.data.store import ImageStore
from ccl_dist.data.table_views import TableViews
from ccl_dist.methods.targets import anchor_targets, distillation_targets
from ccl_dist.nn import distributed
from ccl_dist.nn.transport import TRANSPORT_ROWS, Transport, fit_transport
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.splits import Split
from ccl_dist.training.components import Components


@dataclass(frozen=True)
class Prepared:
    """What is made of a dataset's images once, and then comes from the cache. A table needs none of it."""

    pixels: Reader | None = None
    """The reader of the packed images, or None if a frozen backbone's features stand in for them."""
    untouched: Rows | None = None
    """The features [rows, dim] of the pretrained network, before any training."""
    teacher: Rows | None = None
    """The teacher's features [rows, dim]."""
    served_pixels: Reader | None = None
    """A reader of the evaluated rows as the finished model will read them, if the pack for training differs."""


def start(components: Components, device: torch.device, store: ImageStore | None = None) -> tuple[DataLoader, Prepared]:
    """Prepare the data, initialise the model and build the loader. Every rank calls it.

    It also shows the terms a sample of their targets.
    """
    prepared = distributed.together(lambda: prepare_data(components, device, store))
    if not components.is_stored:
        initialise_model(components, prepared)
    loader = build_loader(components, prepared, device)
    if components.objective:
        sample = _shuffled_rows(components)[:TRANSPORT_ROWS]
        targets = {name: torch.from_numpy(values[sample]) for name, values in loader.targets.items()}
        components.objective.see_targets(targets)
    return loader, prepared


def products_of(components: Components, device: torch.device, store: ImageStore) -> dict[str, Pack | Extraction]:
    """Return what the run needs of every image, by its name in `Prepared`."""
    inputs = components.data.inputs
    networks = components.networks
    if not isinstance(inputs, ImageInputs):
        return {}
    products: dict[str, Pack | Extraction] = {}
    if not networks.has_frozen_backbone:
        products["pixels"] = Pack(inputs.images, store.settings, inputs.stored_size)
    for name, network in (("untouched", networks.untouched), ("teacher", networks.teacher)):
        if network:
            products[name] = Extraction(inputs.images, store.settings, network.encoder, network.checksum, device)
    return products


def prepare_data(components: Components, device: torch.device, store: ImageStore | None = None) -> Prepared:
    """Pack the images, and pass them through the pretrained networks, unless the cache has that. No weight changes."""
    inputs = components.data.inputs
    store = store or ImageStore(components.config.data)
    if not isinstance(inputs, ImageInputs):
        return Prepared()
    products = products_of(components, device, store)
    records = store.open(inputs.images, list(products.values()))
    opened = {name: product.open(stored) for (name, product), stored in zip(products.items(), records, strict=True)}
    served = _served_pack(components, products.get("pixels"), store)
    if served:
        rows = np.sort(np.concatenate(list(components.task.rows().values())))
        (served_records,) = store.open(inputs.images, [served], rows)
        opened["served_pixels"] = served.open(served_records)
    return Prepared(**opened)  # type: ignore[arg-type]


def _served_pack(components: Components, pack: object, store: ImageStore) -> Pack | None:
    """Return the pack that evaluation reads, or None if the `pack` for training will do.

    Evaluation must see the pixels that the finished model will see, which differ in two cases. For a network of timm or
    transformers, images are resized only once, straight to its own size. And a JPEG pack that the user did not ask for
    must not change the figures.
    """
    inputs = components.data.inputs
    config = components.config
    if not isinstance(pack, Pack) or not isinstance(inputs, ImageInputs):
        return None
    size = inputs.size if inputs.images.library else inputs.stored_size
    encoding = "raw" if config.data.pack_format == "auto" and not config.clusters else pack.encoding
    if (size, encoding) == (pack.size, pack.encoding):
        return None
    return Pack(inputs.images, store.settings, size, encoding)


def initialise_model(components: Components, prepared: Prepared) -> None:
    """Fit the parts that start from the training rows: a backbone's standardisation, and a transport's maps."""
    config = components.config
    networks = components.networks
    if networks.backbone and prepared.untouched is not None:
        networks.backbone.fit(torch.from_numpy(prepared.untouched[np.sort(_fitted_rows(components))]))
    body = networks.encoder.body
    has_stored_weights = networks.checksum and not networks.backbone  # those include the maps
    if isinstance(body, Transport) and not has_stored_weights:
        rows = _shuffled_rows(components)[:TRANSPORT_ROWS]
        # Only a method with the term `dependence`, which measures what the maps leave of the groups, moves the groups.
        # For any other, the groups are withheld, and the maps just give the principal components.
        moves_groups = config.recipe.has("dependence") and config.hide.strength > 0
        groups = components.data.conditions[rows] if moves_groups else np.full(len(rows), MISSING)
        fit_transport(body, _encoder_inputs(components, prepared)[rows], groups)


def build_loader(components: Components, prepared: Prepared, device: torch.device) -> DataLoader:
    """Build the loader of the images and their targets, or else of a table's rows or a frozen backbone's features."""
    config = components.config
    inputs = components.data.inputs
    if prepared.pixels is None or isinstance(inputs, TableInputs):
        return _loader_of_rows(components, _encoder_inputs(components, prepared), device)
    names = components.objective.targets if components.objective else []
    made = {name: _target(name, components, prepared) for name in names}
    targets = {name: values for name, values in made.items() if values is not None}
    compiles_views = config.train.compile and device.type != "cpu"  # a CPU's own kernels beat the compiler's
    views = ImageViews(config.views, inputs.size, fused=compiles_views)
    return DataLoader(prepared.pixels, views, config.seed, device, targets)


def _target(name: Target, components: Components, prepared: Prepared) -> Rows | None:
    """Return the target [rows, dim] of this name, or None if the run has no network that gives it."""
    groups = components.data.conditions
    rows = _fitted_rows(components)
    hide = components.config.hide
    if name == "teacher" and prepared.teacher is not None:
        return distillation_targets(prepared.teacher, groups, rows, hide.outputs, hide.strength)
    if name == "anchor" and prepared.untouched is not None:
        return anchor_targets(prepared.untouched, groups, rows, hide.strength)
    if name == "features" and components.networks.backbone:
        return _encoder_inputs(components, prepared)
    return None


def _encoder_inputs(components: Components, prepared: Prepared) -> Rows:
    """Return the encoder's inputs [rows, features]: a table's encoded rows, or a backbone's standardised features."""
    inputs = components.data.inputs
    backbone = components.networks.backbone
    if isinstance(inputs, TableInputs):
        return inputs.matrix
    features = prepared.untouched
    assert backbone is not None and features is not None
    centre = backbone.centre.numpy(force=True).copy()
    scale = backbone.scale.numpy(force=True).copy()
    return Computed(len(features), lambda rows: (features[rows] - centre) / scale)


def _loader_of_rows(components: Components, matrix: Rows, device: torch.device) -> DataLoader:
    """Build a loader that serves the rows of `matrix` [rows, features], with the views that tables have."""
    config = components.config
    data = components.data
    views = TableViews(config.views)
    if components.objective:  # only training makes views, which take values from other training rows
        groups = data.conditions if config.recipe.uses_groups else np.zeros_like(data.conditions)
        widths = [1] * components.networks.input_shape[0]  # each column's number of features
        if isinstance(data.inputs, TableInputs):
            widths = [column.width for column in data.inputs.preprocessing.features]
        rows = _shuffled_rows(components)
        views = TableViews.of(config.views, matrix, widths, groups, rows, device)
    return DataLoader(ArrayReader(matrix), views, config.seed, device)


def _fitted_rows(components: Components) -> Ints:
    """Return the training rows that targets and a backbone's scale are fitted on, in random order."""
    rows = _shuffled_rows(components)
    return rows[:TRANSPORT_ROWS] if components.samples_statistics else rows


def _shuffled_rows(components: Components) -> Ints:
    """Return the training rows in a random order, which is the same at every call."""
    return generator(components.config.seed, Stream.SAMPLE).permutation(components.data.rows(Split.TRAIN))
