"""Download of a Hugging Face Hub dataset's data files into the Hub client's cache."""

import glob
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars

from raysweep.config.errors import SweepError, get_first_line
from raysweep.config.progress import ProgressCallback
from raysweep.data.files import is_ignored_name
from raysweep.data.images.parquet import is_parquet_name
from raysweep.data.shards import CARD_NAME, assign_file_splits

HUB_TIMEOUT_SECONDS = 4


def fetch_dataset(repo_id: str, progress: ProgressCallback) -> tuple[dict[str, Path], list[str]]:
    """Return the dataset's files by name, and the names of the Parquet files of other configurations and splits.

    The files are the Parquet files and then the dataset card, or else one zip archive. Loading scripts are never run.
    A complete download is reused without a request to the Hub, so a resumed run has the same data.
    """
    try:
        return _find_cached_files(repo_id) or _download_files(repo_id, progress)
    except (HTTPError, OSError, HFValidationError) as error:
        if refusal := describe_hub_refusal(error):
            raise SweepError(f"Can't fetch the Hub dataset {repo_id}: {refusal}.") from error
        if isinstance(error, RepositoryNotFoundError | HFValidationError):
            raise SweepError(
                f"No such directory or file: {repo_id}, and no such dataset on the Hugging Face Hub. "
                "Check --data; for a private dataset, run `hf auth login`."
            ) from error
        raise SweepError(
            f"Can't fetch {repo_id} from the Hugging Face Hub ({get_first_line(error).rstrip('.')}), and it is not a "
            "local path. Check the connection, or pass a local directory, zip or Parquet file with --data."
        ) from error


def describe_hub_refusal(error: BaseException | None) -> str | None:
    """Return the reason and the remedy if `error` or one of its causes is a gated repository or a rate limit."""
    while error is not None:
        if isinstance(error, GatedRepoError):
            return "it is gated. Accept its terms on the Hub, then run `hf auth login`"
        if isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            return "the Hub's rate limit is exceeded (HTTP 429). Retry later, or run `hf auth login` for a higher limit"
        error = error.__cause__
    return None


def _find_cached_files(repo_id: str) -> tuple[dict[str, Path], list[str]] | None:
    try:
        repo_files = get_cached_repo_tree(repo_id, repo_type="dataset")
        return _fetch_data_files(repo_id, [file.path for file in repo_files], partial(_fetch_snapshot, repo_id))
    except (CachedRepoTreeNotFoundError, LocalEntryNotFoundError, SweepError):
        return None


def _download_files(repo_id: str, progress: ProgressCallback) -> tuple[dict[str, Path], list[str]]:
    api = HfApi()
    # The other calls retry, and HF_HUB_ETAG_TIMEOUT overrides their timeout. This call does neither.
    api.dataset_info(repo_id, timeout=HUB_TIMEOUT_SECONDS)
    revision = api.resolve_revision(repo_id, repo_type="dataset")

    def download_files(names: list[str]) -> dict[str, Path]:
        label = f"Downloading {repo_id}"
        files: dict[str, Path] = {}
        for name in names:
            progress(label, len(files), len(names))
            files |= _fetch_snapshot(repo_id, [name], revision)
        progress(label, len(names), len(names))
        return files

    with disable_progress_bars():
        repo_names = api.list_repo_files(repo_id, repo_type="dataset", revision=revision)
        return _fetch_data_files(repo_id, repo_names, download_files)


def _fetch_snapshot(repo_id: str, names: list[str], revision: str | None = None) -> dict[str, Path]:
    """Return the paths of `names` at `revision`. If it is None, use the cached revision without a request."""
    patterns = [glob.escape(name) for name in names]
    directory = snapshot_download(
        repo_id, repo_type="dataset", revision=revision, allow_patterns=patterns, local_files_only=revision is None
    )
    return {name: Path(directory, name) for name in names}


def _fetch_data_files(
    repo_id: str, repo_names: Sequence[str], fetch_files: Callable[[list[str]], dict[str, Path]]
) -> tuple[dict[str, Path], list[str]]:
    names = sorted(name for name in repo_names if not any(map(is_ignored_name, name.split("/"))))
    if parquet_names := [name for name in names if is_parquet_name(name)]:
        card = {}
        if CARD_NAME in names:
            with suppress(LocalEntryNotFoundError):  # A download may consist of the data files alone.
                card = fetch_files([CARD_NAME])
        file_splits = assign_file_splits(parquet_names, repo_id, card.get(CARD_NAME))
        return fetch_files(list(file_splits)) | card, [name for name in parquet_names if name not in file_splits]
    zip_names = [name for name in names if name.lower().endswith(".zip")]
    if len(zip_names) != 1:
        raise SweepError(
            f"The Hub dataset {repo_id} has neither Parquet files nor a single zip. Fetch it with "
            f"`hf download {repo_id} --repo-type dataset`, unpack it and pass the directory with --data."
        )
    return fetch_files(zip_names), []
