"""An export in the format of timm or transformers, which that library opens without ccl-dist.

An encoder's body is the library's network, without any layers that we put after it. Its base is the published model
that the run started from, and `squares` is the stage that cuts and resizes its images.

In transformers, the `whole` model may hold a classifier or a text tower besides the image tower, which is all that we
train. The readout says which outputs are the features: see `Readout` in `nn/hub.py`.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file

from ccl_dist.core.console import log
from ccl_dist.core.errors import UserError
from ccl_dist.model.inputs import Squares
from ccl_dist.nn import hub
from ccl_dist.nn.downloads import published_file
from ccl_dist.nn.encoders import Base, Encoder, EncoderSpec, timm_arguments
from ccl_dist.nn.weights import frozen, seeded, storable

WEIGHTS_FILE = "model.safetensors"
TOLERANCE = 1e-4


def write_network(encoder: Encoder, squares: Squares, folder: Path) -> dict[str, bool]:
    """Write the encoder's body, its config and its preprocessing, as the library that defines it stores them.

    Returns what the card must know of a transformers model's outputs, to show how the features are read from them.
    """
    if encoder.spec.library == "transformers":
        return _write_for_transformers(encoder, squares, folder)
    _write_for_timm(encoder, squares, folder)
    return {"has_text": False}


def _write_for_timm(encoder: Encoder, squares: Squares, folder: Path) -> None:
    spec = encoder.spec
    network = encoder.body
    published = cast(dict[str, Any], network.pretrained_cfg)
    arguments = timm_arguments(spec)
    settings: dict[str, Any] = {
        **{key: published[key] for key in ("first_conv", "classifier", "fixed_input_size") if key in published},
        "input_size": spec.input_shape,
        "interpolation": "bilinear",
        "crop_pct": 1.0,
        "crop_mode": "center" if squares.crop else "squash",
        "mean": spec.mean,
        "std": spec.std,
        "num_classes": arguments.pop("num_classes"),
        "license": spec.base.licence if spec.base else None,
    }
    config = {"architecture": spec.name.partition(".")[0], "num_classes": 0, "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": settings}, indent=2))
    save_file({name: storable(weight) for name, weight in network.state_dict().items()}, folder / WEIGHTS_FILE)


def _write_for_transformers(encoder: Encoder, squares: Squares, folder: Path) -> dict[str, bool]:
    """Write the model, after checking on random images that transformers gives the same features as we do.

    Returns whether the model has a text tower, a pooled output, and a map [n, channels, height, width] for its output.
    """
    spec = encoder.spec
    network = cast(hub.HubNetwork, encoder.body)
    with hub.quietly(), seeded():
        whole = _with_our_weights(network, spec.base)
        images = torch.randn(2, *spec.input_shape)
        if not _takes_plainly(whole, images):
            whole = _for_side(whole, squares.size)
        with frozen(network), frozen(whole):
            output = hub.image_tower(whole)(pixel_values=images)
            if not torch.allclose(network.features(output), network(images), rtol=TOLERANCE, atol=TOLERANCE):
                raise UserError(
                    f"transformers would not give this {spec.name}'s features. Export it without --format.",
                    code="other-features",
                )
        whole.to(memory_format=torch.contiguous_format).save_pretrained(folder)
        _image_processor(squares, spec).save_pretrained(folder)
    has_text = hasattr(whole, "text_model")
    if has_text and spec.base:
        _copy_tokenizer(spec.base.name, folder)
    has_pooler = output.get("pooler_output") is not None
    return {"has_text": has_text, "has_pooler": has_pooler, "has_map": output.last_hidden_state.ndim == 4}


def _image_processor(squares: Squares, spec: EncoderSpec) -> Any:
    """Return a processor of transformers that resizes and normalises images as the model does."""
    from transformers import BitImageProcessor

    square = {"height": squares.size, "width": squares.size}
    return BitImageProcessor(
        size={"shortest_edge": squares.size} if squares.crop else square,
        do_center_crop=squares.crop,
        crop_size=square,
        resample=2,  # bilinear
        image_mean=list(spec.mean),
        image_std=list(spec.std),
    )


def _with_our_weights(network: hub.HubNetwork, base: Base | None) -> Any:
    """Return the base model with `network`'s weights. Any classifier or text tower of its own stays as it was.

    If the base cannot be loaded, warn and return the image tower alone. That will not do if the features pass through
    CLIP's projection, which lies outside the tower, so the error is then raised.
    """
    try:
        whole = _base_model(base)
    except UserError as error:
        if network.readout == "projected":
            raise
        log.warning("The export holds the image network alone, without any classifier or text tower. %s", error)
        return network.model
    tower = hub.image_tower(whole)
    ours = network.model.state_dict()
    tower.load_state_dict({name: ours.get(name, weight) for name, weight in tower.state_dict().items()})
    if network.readout == "projected":
        whole.visual_projection.load_state_dict(network.projection.state_dict())
    if hasattr(whole.config, "mask_ratio"):
        whole.config.mask_ratio = 0.0  # or a masked autoencoder drops patches even in evaluation mode
    return whole


def _base_model(base: Base | None) -> Any:
    """Load the published model that the run started from, with its classifier if it has one.

    Refuse if the run does not record it, or if its weights have changed since.
    """
    import transformers

    if base is None:
        raise UserError("The run does not record its base model.", code="no-base-model")
    config = json.loads(published_file(base.name, "config.json").read_bytes())
    published = hub.read_model(base.name, config)  # this drops any classifier
    if published.checksum(published.readout) != base.checksum:
        raise UserError(f"The weights of {base.name} have changed since the run. Restore them.", code="weights-changed")
    class_names = config.get("architectures") or [""]
    saved_as = getattr(transformers, class_names[0], None)  # the class that its makers saved it from
    if saved_as is None or isinstance(published.model, saved_as) or "ImageClassification" not in saved_as.__name__:
        return published.model
    with hub.asking_transformers(base.name, "Check its config.json."):
        with_classifier, _ = hub.load_model(saved_as, base.name)
        return with_classifier


def _takes_plainly(whole: Any, images: torch.Tensor) -> bool:
    """Whether the model takes images of this size without being told to interpolate its positions."""
    try:
        with frozen(whole):
            hub.image_tower(whole)(pixel_values=images)
    except (ValueError, RuntimeError):
        return False
    return True


def _for_side(whole: Any, side: int) -> Any:
    """Return the same model for images of this side, with its table of positions interpolated once and for all."""
    config = type(whole.config).from_dict(whole.config.to_dict())
    getattr(config, "vision_config", config).image_size = side
    resized = type(whole)(config)
    weights = whole.state_dict()
    embeddings = hub.image_tower(whole).embeddings
    for name, wanted in resized.state_dict().items():
        if wanted.shape != weights[name].shape:  # only the table of positions depends on the side
            # The interpolation needs only the shape of these tokens, [1, positions, dim].
            tokens = torch.zeros(1, *wanted.shape[-2:])
            weights[name] = embeddings.interpolate_pos_encoding(tokens, side, side).reshape(wanted.shape)
    resized.load_state_dict(weights)
    return resized


def _copy_tokenizer(name: str, folder: Path) -> None:
    """Save the tokenizer of the published model `name` into `folder`, or warn if it cannot be had."""
    from transformers import AutoTokenizer

    with suppress(UserError), hub.asking_transformers(name, remedy=""):
        published_file(name, "tokenizer_config.json")  # called only to fail if the model has no tokenizer
        hub.cache_first(AutoTokenizer, name, trust_remote_code=False).save_pretrained(folder)
        return
    log.warning("%s has no tokenizer at hand, so the export has none.", name)
