"""From a manifest's inputs to the batches that train the encoder."""

from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ccl_dist import distributed
from ccl_dist.config.methods import METHODS
from ccl_dist.console import progress
from ccl_dist.data.images import Images
from ccl_dist.data.inputs import ImageInputs, TableInputs
from ccl_dist.data.loaders import ArrayLoader, Loader
from ccl_dist.data.plan import Stream, generator, shares
from ccl_dist.data.splits import Split
from ccl_dist.data.tables.categories import MISSING
from ccl_dist.data.views.images import ImageViews, resized
from ccl_dist.data.views.tables import TableViews
from ccl_dist.fitting import transport
from ccl_dist.fitting.parts import Parts
from ccl_dist.models.backbone import Backbone
from ccl_dist.models.layers import Matrix
from ccl_dist.models.modes import frozen
from ccl_dist.models.transport import Transport
from ccl_dist.training.feed import Feed


class ImageStore:
    """Where decoded images and their features are kept: here, in memory. The pipeline keeps them on disk."""

    def loader(self, inputs: ImageInputs) -> Loader:
        side = inputs.stored_size
        pixels = np.empty((len(inputs.images.digests), side, side, 3), np.uint8)
        for position, image in inputs.images.decoded(side):
            pixels[position] = image
        return ArrayLoader(pixels)

    def features(self, backbone: Backbone, checksum: str | None, images: Images, device: torch.device) -> Matrix:
        """[images, dim], before standardisation. Each rank computes its share, and all get the whole."""
        counts = shares(len(images.digests), distributed.world_size())
        own = images.take(np.arange(sum(counts))[distributed.own_rows(counts)])
        features = distributed.together(lambda: _extract(backbone, own, device))
        return distributed.gather_rows(features, counts).cpu().numpy()


def _extract(backbone: Backbone, images: Images, device: torch.device) -> Tensor:
    encoder, size = backbone.encoder.to(device), backbone.encoder.spec.input_shape[-1]
    features, decoded = torch.empty(len(images.digests), encoder.dim, device=device), images.decoded(size)
    with frozen(encoder), progress("Features", len(features)) as advance:
        while batch := list(islice(decoded, 16 if device.type == "cpu" else 256)):
            positions, pixels = zip(*batch, strict=True)
            features[list(positions)] = encoder(resized(torch.from_numpy(np.stack(pixels)).to(device), size))
            for _ in batch:
                advance()
    backbone.cpu()
    return features


def open_feed(parts: Parts, device: torch.device, store: ImageStore) -> Feed:
    """Every rank calls it."""
    inputs, features = parts.data.inputs, None
    if isinstance(inputs, TableInputs):
        _start_transport(inputs.matrix, parts)
        return _feed_of_rows(inputs.matrix, [each.width for each in inputs.preprocessing.features], parts, device)
    if parts.backbone and (parts.frozen_backbone or parts.objective):
        features = torch.from_numpy(store.features(parts.backbone, parts.weights_checksum, inputs.images, device))
        if not parts.backbone.centre.any():  # a finished model keeps its own standardisation
            parts.backbone.fit(features[parts.data.rows(Split.TRAIN)])
        features = parts.backbone.standardised(features)
        _start_transport(features.numpy(), parts)
        if parts.frozen_backbone:
            return _feed_of_rows(features.numpy(), [1] * features.shape[1], parts, device)
    loader = distributed.together(lambda: store.loader(inputs))
    fused = parts.recipe.train.compile and device.type != "cpu"  # a CPU's own kernels beat the compiler's
    return Feed(loader, ImageViews(parts.recipe.views, inputs.size, fused), parts.recipe.seed, device, features)


def _start_transport(matrix: Matrix, parts: Parts) -> None:
    """Only `hide` lets it move the groups. For any other method it starts as the principal components."""
    body, recipe = parts.encoder.body, parts.recipe
    if isinstance(body, Transport) and not body.basis.any():  # a finished model keeps its own
        rows = generator(recipe.seed, Stream.SAMPLE).permutation(parts.data.rows(Split.TRAIN))[: transport.MAX_ROWS]
        moves = METHODS[recipe.method].moves_groups and recipe.hide.strength > 0
        transport.fit_transport(
            body, matrix[rows], parts.data.conditions[rows] if moves else np.full(len(rows), MISSING)
        )


def _feed_of_rows(matrix: Matrix, widths: list[int], parts: Parts, device: torch.device) -> Feed:
    """`widths` are the columns' numbers of features."""
    recipe, data = parts.recipe, parts.data
    views = TableViews(recipe.views)
    if parts.objective:  # only training needs donors and neighbours
        shuffled = generator(recipe.seed, Stream.SAMPLE).permutation(data.rows(Split.TRAIN))
        groups = data.conditions if METHODS[recipe.method].knows_groups else np.zeros_like(data.conditions)
        views = TableViews.of(recipe.views, torch.from_numpy(matrix), widths, groups, shuffled, device)
    return Feed(ArrayLoader(matrix), views, recipe.seed, device)
