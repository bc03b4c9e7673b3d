"""The three steps between assembling a model and training it: prepare the data, initialise, and build the loader."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.methods import Target
from ccl_dist.core.seeds import Stream, generator
from ccl_dist.data.image_views import ImageViews
from ccl_dist.data.loader import ArrayReader, DataLoader, Reader
from ccl_dist.data.store import ImageStore
from ccl_dist.data.table_views import TableViews
from ccl_dist.methods.targets import anchor_targets, distillation_targets
from ccl_dist.nn import distributed
from ccl_dist.nn.transport import TRANSPORT_ROWS, Transport, fit_transport
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.dataset import ImageInputs, TableInputs
from ccl_dist.tables.splits import Split
from ccl_dist.training.components import Components
from ccl_dist.training.networks import Pretrained


@dataclass(frozen=True)
class Prepared:
    """What is made of a dataset's images once, and then comes from the cache. A table needs none of it."""

    pixels: Reader | None = None
    """None if a frozen backbone's features stand in for them."""
    untouched: Matrix | None = None
    """[rows, dim]: the features of the pretrained network, before any training."""
    teacher: Matrix | None = None
    """[rows, dim]."""
    served_pixels: Reader | None = None
    """The images as the finished model will read them, if the pack for training has another size."""


def start(components: Components, device: torch.device, store: ImageStore | None = None) -> tuple[DataLoader, Prepared]:
    """All three steps. Every rank calls it."""
    prepared = prepare_data(components, device, store)
    if not components.is_stored:
        initialise_model(components, prepared)
    loader = build_loader(components, prepared, device)
    if components.objective:
        sample = _shuffled_rows(components)[:TRANSPORT_ROWS]
        components.objective.see_targets({name: values[sample] for name, values in loader.targets.items()})
    return loader, prepared


def prepare_data(components: Components, device: torch.device, store: ImageStore | None = None) -> Prepared:
    """Pack the images, and pass them through the pretrained networks, unless the cache has that. No weight changes."""
    inputs, networks = components.data.inputs, components.networks
    if not isinstance(inputs, ImageInputs):
        return Prepared()
    cache = store or ImageStore(components.config.data)

    def features(network: Pretrained | None) -> Matrix | None:
        return cache.features(network.encoder, network.checksum, inputs.images, device) if network else None

    untouched = features(networks.untouched)
    teacher = features(networks.teacher)
    if networks.has_frozen_backbone:
        return Prepared(untouched=untouched)
    pixels = distributed.together(lambda: cache.reader(inputs))
    served_pixels = None
    if inputs.images.library and inputs.stored_size != inputs.size:  # a library resizes a file only once
        served_pixels = distributed.together(lambda: cache.reader(replace(inputs, stored_size=inputs.size)))
    return Prepared(pixels, untouched, teacher, served_pixels)


def initialise_model(components: Components, prepared: Prepared) -> None:
    """Fit the parts that start from the training rows: a backbone's standardisation, and a transport's maps."""
    data, config, networks = components.data, components.config, components.networks
    if networks.backbone and prepared.untouched is not None:
        networks.backbone.fit(torch.from_numpy(prepared.untouched[data.rows(Split.TRAIN)]))
    body = networks.encoder.body
    if isinstance(body, Transport) and not (networks.checksum and not networks.backbone):  # stored weights have maps
        rows = _shuffled_rows(components)[:TRANSPORT_ROWS]
        # Without the term that measures what the maps leave of the groups, they start as the principal components.
        moves_groups = config.recipe.has("dependence") and config.hide.strength > 0
        groups = data.conditions[rows] if moves_groups else np.full(len(rows), MISSING)
        fit_transport(body, _encoder_inputs(components, prepared)[rows], groups)


def build_loader(components: Components, prepared: Prepared, device: torch.device) -> DataLoader:
    config, inputs, objective = components.config, components.data.inputs, components.objective
    if prepared.pixels is None or isinstance(inputs, TableInputs):
        return _loader_of_rows(components, _encoder_inputs(components, prepared), device)
    made = {name: _target(name, components, prepared) for name in (objective.targets if objective else ())}
    targets = {name: torch.from_numpy(values) for name, values in made.items() if values is not None}
    fused = config.train.compile and device.type != "cpu"  # a CPU's own kernels beat the compiler's
    return DataLoader(prepared.pixels, ImageViews(config.views, inputs.size, fused), config.seed, device, targets)


def _target(name: Target, components: Components, prepared: Prepared) -> Matrix | None:
    """[rows, dim], or None if the run has no network that gives it."""
    groups, rows, hide = components.data.conditions, _shuffled_rows(components), components.config.hide
    if name == "teacher" and prepared.teacher is not None:
        return distillation_targets(prepared.teacher, groups, rows, hide.dim, hide.strength)
    if name == "anchor" and prepared.untouched is not None:
        return anchor_targets(prepared.untouched, groups, rows, hide.strength)
    if name == "features" and components.networks.backbone:
        return _encoder_inputs(components, prepared)
    return None


def _encoder_inputs(components: Components, prepared: Prepared) -> Matrix:
    """[rows, features]: a table's encoded rows, or a backbone's standardised features."""
    inputs, backbone = components.data.inputs, components.networks.backbone
    if isinstance(inputs, TableInputs):
        return inputs.matrix
    assert backbone is not None and prepared.untouched is not None
    return backbone.standardised(torch.from_numpy(prepared.untouched)).numpy()


def _loader_of_rows(components: Components, matrix: Matrix, device: torch.device) -> DataLoader:
    config, data = components.config, components.data
    views = TableViews(config.views)
    if components.objective:  # only training needs donors and neighbours
        groups = data.conditions if config.recipe.uses_groups else np.zeros_like(data.conditions)
        widths = [1] * matrix.shape[1]
        if isinstance(data.inputs, TableInputs):
            widths = [column.width for column in data.inputs.preprocessing.features]
        rows = _shuffled_rows(components)
        views = TableViews.of(config.views, torch.from_numpy(matrix), widths, groups, rows, device)
    return DataLoader(ArrayReader(matrix), views, config.seed, device)


def _shuffled_rows(components: Components) -> Ints:
    """The training rows."""
    return generator(components.config.seed, Stream.SAMPLE).permutation(components.data.rows(Split.TRAIN))
