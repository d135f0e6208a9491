"""Calling `from_pretrained` of transformers, without its log output and with one-line errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url, resolve_revision, try_to_load_from_cache
from huggingface_hub.errors import HTTPError, RevisionResolutionError
from safetensors import SafetensorError

from raysweep.config.errors import SweepError, get_first_line
from raysweep.data.files import is_mistyped_path
from raysweep.data.images.hub import HUB_TIMEOUT_SECONDS, describe_hub_refusal
from raysweep.models.backbones.classifier import get_pretrained_weights
from raysweep.models.serialization import check_model_files

_CHECKPOINT_HINT = (
    "--set checkpoint= takes a Hub id or a directory with an image model's config, preprocessor config and "
    "safetensors weights."
)


@contextmanager
def silence_transformers() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def load_pretrained(loader: Any, checkpoint: str, **options: Any) -> Any:
    """Return `loader.from_pretrained` of `checkpoint`, which is a Hub id or a directory."""
    # Without safetensors weights, transformers posts the id to a conversion service and loads its pull request.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    options["trust_remote_code"] = False  # The default asks on the terminal.
    directory = Path(checkpoint).expanduser()
    source = str(directory) if directory.is_dir() else checkpoint
    if not directory.is_dir() and is_mistyped_path(checkpoint):
        raise SweepError(f"Can't load the checkpoint {checkpoint!r}: no such directory. {_CHECKPOINT_HINT}")
    try:
        with silence_transformers():
            # Prefer the local copy, so that a resumed run uses the same revision even if the Hub has a newer one.
            with suppress(OSError):
                return loader.from_pretrained(source, local_files_only=True, **options)
            if not directory.is_dir():
                # If the Hub is unreachable, the download itself would retry for minutes.
                get_hf_file_metadata(hf_hub_url(checkpoint, "config.json"), timeout=HUB_TIMEOUT_SECONDS)
                with suppress(RevisionResolutionError):  # All files come from the commit of the first download.
                    options["revision"] = resolve_revision(checkpoint, local_files_only=True).resolved
            return loader.from_pretrained(source, **options)
    except (OSError, ValueError, HTTPError, SafetensorError) as error:
        if refusal := describe_hub_refusal(error):
            raise SweepError(f"Can't fetch the checkpoint {checkpoint!r}: {refusal}.") from error
        if local_directory := _find_local_directory(source):
            check_model_files(local_directory)
        reason = get_first_line(error).rstrip(".")
        raise SweepError(f"Can't load the checkpoint {checkpoint!r} ({reason}). {_CHECKPOINT_HINT}") from error


def load_model(model_class: Any, checkpoint: str, **options: Any) -> Any:
    """Return the float32 model. Only the weights of a classifier's head may be missing from `checkpoint`."""
    model, loading_info = load_pretrained(
        model_class, checkpoint, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
    )
    missing = set(loading_info["missing_keys"])
    if "ForImageClassification" in type(model).__name__:
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing &= {prefix + name for name in get_pretrained_weights(model)}
    if missing:
        raise SweepError(
            f"Checkpoint {checkpoint!r} has no weights for {len(missing)} tensors, such as {min(missing)}."
        )
    return model


def _find_local_directory(source: str) -> Path | None:
    if Path(source).is_dir():
        return Path(source)
    with suppress(ValueError):  # Not a valid Hub id.
        if isinstance(config_path := try_to_load_from_cache(source, "config.json"), str):
            return Path(config_path).parent
    return None
