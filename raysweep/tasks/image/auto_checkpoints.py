"""The candidates of `checkpoint="auto"`, and their download."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from raysweep.config.errors import SweepError, get_first_line

AUTO = "auto"
PUBLISHED_CHECKPOINT = "google/vit-base-patch16-224-in21k"
FILE_NAMES = ("config.json", "preprocessor_config.json", "model.safetensors")


@dataclass(frozen=True, kw_only=True)
class PinnedCheckpoint:
    revision: str
    download_bytes: int
    license: str = "apache-2.0"


AUTO_CHECKPOINTS = {
    # The file also holds the text encoder, which is not loaded.
    "google/siglip2-base-patch16-224": PinnedCheckpoint(
        revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2", download_bytes=1_500_800_904
    ),
    "facebook/dinov2-base": PinnedCheckpoint(
        revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415", download_bytes=346_345_912
    ),
    "facebook/dinov2-small": PinnedCheckpoint(
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056", download_bytes=88_249_960
    ),
    PUBLISHED_CHECKPOINT: PinnedCheckpoint(
        revision="b4569560a39a0f1af58e3ddaf17facf20ab919b0", download_bytes=345_579_424
    ),
}
"""In order of preference."""


def find_download_bytes(name: str, *, is_pinned: bool) -> int | None:
    """Return the size of the weights that loading `name` will download, or None if they are local or unknown."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HTTPError

    from raysweep.data.files import is_mistyped_path
    from raysweep.data.images.hub import HUB_TIMEOUT_SECONDS

    if is_pinned:
        return None if _find_snapshot(name) else AUTO_CHECKPOINTS[name].download_bytes
    if not (find_cached_file(name, "config.json") or is_mistyped_path(name)):
        with suppress(OSError, ValueError, HTTPError):  # Loading the checkpoint reports the error.
            return get_hf_file_metadata(hf_hub_url(name, FILE_NAMES[-1]), timeout=HUB_TIMEOUT_SECONDS).size
    return None


def find_cached_file(name: str, file_name: str, revision: str | None = None) -> Path | None:
    """Return the path of a file of the directory or Hub repository `name`, without any request."""
    from huggingface_hub import try_to_load_from_cache

    if (path := Path(name, file_name).expanduser()).is_file():
        return path
    with suppress(ValueError):  # Not a valid Hub id.
        if isinstance(cached_path := try_to_load_from_cache(name, file_name, revision=revision), str):
            return Path(cached_path)
    return None


def fetch_pinned_checkpoint(name: str) -> str:
    """Return the directory with the pinned revision of `name`, downloading it if necessary."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import HTTPError

    from raysweep.data.images.hub import HUB_TIMEOUT_SECONDS, describe_hub_refusal

    if directory := _find_snapshot(name):
        return str(directory)
    revision = AUTO_CHECKPOINTS[name].revision
    try:
        # If the Hub is unreachable, the download itself would retry for minutes.
        get_hf_file_metadata(hf_hub_url(name, FILE_NAMES[0], revision=revision), timeout=HUB_TIMEOUT_SECONDS)
        paths = [hf_hub_download(name, file_name, revision=revision) for file_name in FILE_NAMES]
    except (OSError, RuntimeError, HTTPError) as error:  # hf_xet raises RuntimeError for a failed transfer.
        reason = describe_hub_refusal(error) or get_first_line(error).rstrip(".")
        raise SweepError(f"Can't fetch the checkpoint {name!r}: {reason}.") from error
    return str(Path(paths[0]).parent)


def _find_snapshot(name: str) -> Path | None:
    paths = [find_cached_file(name, file_name, AUTO_CHECKPOINTS[name].revision) for file_name in FILE_NAMES]
    return paths[0].parent if paths[0] and all(paths) else None
