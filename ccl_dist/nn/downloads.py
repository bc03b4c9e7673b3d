"""The files of a published network, from a folder, the hub's cache or the hub."""

import re
from contextlib import suppress
from pathlib import Path

from ccl_dist.core.errors import UserError

SECONDS_TO_ANSWER = 10
OFFLINE_ADVICE = "For a node without a network, run `ccl pack` with this config on one that has it."


def published_file(name: str, file: str) -> Path:
    """Return the local path of a `file` of the folder or hub repository `name`. The cache comes before the hub."""
    if Path(name).is_dir():
        if not Path(name, file).is_file():
            raise UserError(
                f"{name} has no {file}. Give a folder that transformers, timm or ccl-dist has saved to.",
                code="no-model",
            )
        return Path(name, file)
    if name.startswith(("/", ".", "~")):
        raise UserError(f"{name} is not a folder. Check the path.", code="no-folder")
    from huggingface_hub import hf_hub_download

    cached = cached_file(name, file)
    if cached:
        return cached
    try:
        return Path(hf_hub_download(name, file, etag_timeout=SECONDS_TO_ANSWER))
    except Exception as error:  # the hub's client raises the errors of its HTTP library too
        raise UserError(
            f"{name} is no folder, and its {file} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name. {OFFLINE_ADVICE}",
            code="download-failed",
        ) from error


def cached_file(name: str, file: str) -> Path | None:
    """Return the path of a `file` if the folder `name` or the hub's cache has it.

    This never uses the network, whereas a download with `local_files_only` would still open a connection.
    """
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    with suppress(ValueError):  # no repository can have this name
        cached = try_to_load_from_cache(name, file)
        return Path(cached) if isinstance(cached, str) else None
    return None


def fetch_card(name: str) -> None:
    """Put the model card into the cache, if there is one. It may ask the hub."""
    with suppress(UserError):
        published_file(name, "README.md")


def stated_licence(name: str) -> str | None:
    """Return the licence in the front matter of the model card, if the folder or the cache has the card."""
    card = cached_file(name, "README.md")
    if card is None:
        return None
    text = card.read_text("utf-8-sig", errors="replace")
    stated = re.search(r"""(?m)^license:[\s'"-]*([\w.+-]+)""", text)
    return stated[1] if stated else None
