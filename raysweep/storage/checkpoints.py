"""The checkpoint files of a run: their names and their retention policy."""

import hashlib
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from raysweep.storage.metadata import RunMetadata
from raysweep.storage.records import TrialRecord, rank_completed
from raysweep.storage.store import Store

CHECKPOINT_DIRECTORY = "checkpoints"
CHECKPOINT_NAME = re.compile(r"\d{4,}-[0-9a-f]{8}((\.state|\.outputs)?\.safetensors|\.(state|files)\.zip)")
MAX_PAUSED_BYTES = 300 * 2**20
MIN_PAUSED_STATES = 3


class SplitOutputs(NamedTuple):
    """A model's outputs for every example of a split, and their targets."""

    outputs: np.ndarray
    targets: np.ndarray


def get_trial_id(key: str) -> int:
    """Return the `trial` of the record whose `checkpoint_key` is `key`."""
    return int(key.partition("-")[0])


def get_average_key(records: Sequence[TrialRecord]) -> str:
    """Return the stem of the files of the model that averages `records`. It has the form of a `checkpoint_key`."""
    content = " ".join(record.checkpoint_key for record in records)
    return f"{records[0].trial:04d}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"


def get_state_name(key: str) -> str:
    """Return the file name for the weights and optimizer state of an unfinished trial."""
    return f"{CHECKPOINT_DIRECTORY}/{key}.state.safetensors"


def get_weights_name(key: str) -> str:
    """Return the file name for the weights of a completed trial's best evaluation."""
    return f"{CHECKPOINT_DIRECTORY}/{key}.safetensors"


def get_state_archive_name(key: str) -> str:
    """Return the file name for the checkpoint and the files of an unfinished trial of a user's loop."""
    return f"{CHECKPOINT_DIRECTORY}/{key}.state.zip"


def get_files_name(key: str) -> str:
    """Return the file name for the output files of a completed trial of a user's loop."""
    return f"{CHECKPOINT_DIRECTORY}/{key}.files.zip"


def get_model_name(record: TrialRecord) -> str:
    """Return the file name for what a completed trial exports."""
    return (get_files_name if record.has_files else get_weights_name)(record.checkpoint_key)


def get_outputs_name(key: str) -> str:
    """Return the file name for a model's outputs and targets on the test split, or on validation if there is none."""
    return f"{CHECKPOINT_DIRECTORY}/{key}.outputs.safetensors"


def write_outputs(store: Store, key: str, outputs: SplitOutputs) -> None:
    store.write_bytes(get_outputs_name(key), safetensors.numpy.save(outputs._asdict()))


def read_outputs(store: Store, key: str) -> SplitOutputs | None:
    try:
        arrays = safetensors.numpy.load(store.read_bytes(get_outputs_name(key)))
    except (FileNotFoundError, safetensors.SafetensorError):
        return None
    return SplitOutputs(**arrays)


def delete_outputs(store: Store) -> None:
    for name in _list_checkpoints(store):
        if name.endswith(".outputs.safetensors"):
            store.delete_file(name)


class PausedStateCache:
    """Bounds disk use by evicting the states of the lowest-ranked paused trials, which restart if promoted."""

    def __init__(
        self, store: Store, rank_paused: Callable[[], Sequence[TrialRecord]], get_name: Callable[[str], str]
    ) -> None:
        """`get_name` maps a checkpoint key to the name of its state file."""
        self.store, self.rank_paused, self.get_name = store, rank_paused, get_name
        self.sizes = {record.trial: store.get_size(get_name(record.checkpoint_key)) or 0 for record in rank_paused()}

    def update_trial(self, record: TrialRecord) -> None:
        """Call when a trial has finished, or may have written its state."""
        if record.is_finished:
            self._delete_state(record)
        elif record.status == "paused":
            self.sizes[record.trial] = self.store.get_size(self.get_name(record.checkpoint_key)) or 0
            if sum(self.sizes.values()) > MAX_PAUSED_BYTES:
                self._evict_states()

    def _evict_states(self) -> None:
        total = 0
        for rank, record in enumerate(self.rank_paused()):
            size = self.sizes.get(record.trial, 0)
            total += size
            if size and rank >= MIN_PAUSED_STATES and total > MAX_PAUSED_BYTES:
                self._delete_state(record)

    def _delete_state(self, record: TrialRecord) -> None:
        self.sizes.pop(record.trial, None)
        self.store.delete_file(self.get_name(record.checkpoint_key))


def list_retained_trials(group_records: Sequence[TrialRecord], metadata: RunMetadata) -> list[TrialRecord]:
    """Return the completed trials of one group whose models may be exported or reused by the confirmation."""
    if any(record.stage in ("select", "confirm") for record in group_records):
        return [record for record in group_records if record.status == "completed"]
    ranking, size = rank_completed(group_records, metadata.experiment.objective), metadata.progress.size
    if size is None or not size.can_reuse_search_trials:
        return ranking[:1]
    finalists = [record for record in ranking if record.origin != "defaults"][: size.finalists]
    return finalists + [record for record in ranking if record.origin == "defaults"]


def delete_stale_checkpoints(store: Store, records: Sequence[TrialRecord], metadata: RunMetadata) -> None:
    """Delete the checkpoints that no record needs, and truncated ones, which are then recomputed."""
    groups = [[record for record in records if record.group == group] for group in {r.group for r in records}]
    required = {
        *(get_state_name(record.checkpoint_key) for record in records if not record.is_finished),
        *(get_state_archive_name(record.checkpoint_key) for record in records if not record.is_finished),
        *(get_model_name(record) for group in groups for record in list_retained_trials(group, metadata)),
        *(get_outputs_name(record.checkpoint_key) for record in records),
    }
    if average := metadata.progress.seed_average:
        required |= {get_weights_name(average.checkpoint_key), get_outputs_name(average.checkpoint_key)}
    delete_checkpoints_except(
        store, [name for name in required & _list_checkpoints(store) if _is_complete_file(store, name)]
    )


def _is_complete_file(store: Store, name: str) -> bool:
    """Return whether the file's size matches its header. safetensors would download all of a remote file."""
    with store.filesystem.open_input_file(store.get_path(name)) as file:
        if name.endswith(".zip"):
            try:
                return zipfile.is_zipfile(file)
            except ValueError:  # pyarrow's error for a seek before the start of a short file.
                return False
        header_bytes = int.from_bytes(file.read(8), "little")
        try:
            tensors = json.loads(file.read(min(header_bytes, file.size())))
        except ValueError:
            return False
        return bool(file.size() == 8 + header_bytes + max(entry["data_offsets"][1] for entry in tensors.values()))


def delete_checkpoints_except(store: Store, names: Iterable[str]) -> None:
    for name in _list_checkpoints(store) - set(names):
        store.delete_file(name)


def _list_checkpoints(store: Store) -> set[str]:
    """Return the checkpoint files that raysweep wrote. Users may keep other files in the directory."""
    files = filter(CHECKPOINT_NAME.fullmatch, store.list_names(CHECKPOINT_DIRECTORY))
    return {f"{CHECKPOINT_DIRECTORY}/{file}" for file in files}
