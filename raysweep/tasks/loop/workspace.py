"""The local files of a running loop, and their transfer to and from the run directory."""

import fcntl
import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raysweep.config.errors import SweepError
from raysweep.storage.archives import extract_archive, write_archive
from raysweep.storage.checkpoints import get_files_name, get_state_archive_name
from raysweep.storage.store import Store
from raysweep.training.trial_runner import StorageError

PROGRESS_FILE = "progress.json"


class TrialWorkspace:
    """Each subdirectory of `root` is created when it is first used."""

    def __init__(self, root: Path, store: Store, checkpoint_key: str) -> None:
        self.root, self.store, self.checkpoint_key = root, store, checkpoint_key
        self.output_directory = root / "output"
        self.checkpoint_directory = root / "checkpoint"
        """The checkpoint that the trial resumes from."""
        self.best_directory = root / "best"
        """The checkpoint of the best report, which is the model of a loop that writes no output file."""
        self.working_directory = Path.cwd()
        self._checkpoint_lock = ExitStack()

    def create_scratch_directory(self) -> Path:
        """Return a directory for files that are neither stored nor exported."""
        (directory := self.root / "scratch").mkdir(parents=True, exist_ok=True)
        return directory

    def restore_state(self) -> dict[str, Any] | None:
        """Extract the trial's saved state and return its progress, or None if it starts from the beginning."""
        try:
            if not extract_archive(self.store, get_state_archive_name(self.checkpoint_key), self.root):
                return None
        except SweepError:
            self.delete_files()
            return None
        self.checkpoint_directory.mkdir(exist_ok=True)
        progress: dict[str, Any] = json.loads((self.root / PROGRESS_FILE).read_text())
        return progress

    def save_state(self, checkpoint: Path, progress: dict[str, Any]) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        (self.root / PROGRESS_FILE).write_text(json.dumps(progress))
        paths = (self.output_directory, self.best_directory, self.root / PROGRESS_FILE)
        sources = {path.name: path for path in paths} | {self.checkpoint_directory.name: checkpoint}
        write_archive(self.store, get_state_archive_name(self.checkpoint_key), sources, staging_directory=self.root)

    def lock_checkpoint(self, checkpoint: str | os.PathLike[str]) -> Path:
        """Lock a reported directory until the next one, and return its absolute path.

        Concurrent trials that write to one directory would resume from, and export, each other's weights.
        """
        directory, name = Path(checkpoint).resolve(), os.fspath(checkpoint)
        advice = "Write each checkpoint to a tempfile.TemporaryDirectory()."
        if not directory.is_dir():
            raise SweepError(f"trial.report() needs a directory as checkpoint, not {name!r}.")
        if directory == self.working_directory:
            raise SweepError(f"The checkpoint {name!r} is the working directory, which all trials share. {advice}")
        self.unlock_checkpoint()
        self._checkpoint_lock.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StorageError(f"Concurrent trials overwrite each other's checkpoint in {name!r}. {advice}") from None
        except OSError:  # NFS cannot lock a directory.
            return directory
        self._checkpoint_lock.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # Forked children share the descriptor.
        return directory

    def unlock_checkpoint(self) -> None:
        self._checkpoint_lock.close()

    def keep_best_checkpoint(self, checkpoint: Path, *, is_required: bool) -> None:
        """Unless `is_required`, output files make the copy unnecessary."""
        shutil.rmtree(self.best_directory, ignore_errors=True)
        if is_required or not _has_files(self.output_directory):
            shutil.copytree(checkpoint, self.best_directory)

    def save_files(self, *, includes_best: bool) -> bool:
        """Store the files of a completed trial, and return whether it has any.

        With `includes_best`, the best checkpoint is added to the output files, and replaces those of the same name.
        """
        if includes_best and _has_files(self.best_directory) and _has_files(self.output_directory):
            shutil.copytree(self.best_directory, self.output_directory, dirs_exist_ok=True)
        directory = next(filter(_has_files, (self.output_directory, self.best_directory)), None)
        if directory is not None:
            write_archive(self.store, get_files_name(self.checkpoint_key), {"": directory}, staging_directory=self.root)
        return directory is not None

    def delete_files(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


def _has_files(directory: Path) -> bool:
    return directory.is_dir() and any(path.is_file() for path in directory.rglob("*"))
