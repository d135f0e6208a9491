"""Submit a sweep to a cluster as a Ray job."""

import os
import shutil
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from raysweep.cluster.job import ACCEPTED_MESSAGE, JobRequest
from raysweep.cluster.job_client import JobClient
from raysweep.config.discovery import find_experiment
from raysweep.config.errors import PACKAGE_DIRECTORY, SweepError
from raysweep.config.options import Options
from raysweep.config.requirements import collect_imports
from raysweep.config.version import VERSION
from raysweep.storage.store import Store


def submit_sweep(target: str, options: Options, *, detach: bool) -> int:
    """Run the sweep on the cluster at `options.address`, and return the job's exit code."""
    file = Path(target).expanduser().absolute()
    is_file = file.suffix == ".py" and file.is_file()
    if not is_file:  # An experiment file is not imported here, because its dependencies may be only on the cluster.
        options.apply_to(find_experiment(target))
    if options.out is None and not options.dry_run:
        raise SweepError(
            "submit requires an --out that this machine and the cluster can access: an s3:// URI or a shared directory."
        )
    client = JobClient(options.address or "")
    options, paths = _resolve_paths(options)
    store = Store.from_location(options.out) if options.out and not options.dry_run else None
    is_new_directory = store is not None and store.is_local and not store.has_entry("")
    with tempfile.TemporaryDirectory(prefix="raysweep-") as directory:
        copy_job_code(file if is_file else None, Path(directory))
        request = JobRequest(
            target=file.name if is_file else target,
            options=replace(options, address="auto"),
            paths=paths,
            marker=store.write_marker() if store else None,
        )
        request.save(Path(directory))
        job_id = client.submit_job("python -m raysweep.cli.job", Path(directory), name=f"raysweep {request.target}")
    print(
        f"Submitted job {job_id}. It keeps running if you press Ctrl-C or disconnect.",
        client.format_commands(job_id),
        sep="\n",
        flush=True,
    )
    exit_code = client.wait_for_job(job_id, detach_after=ACCEPTED_MESSAGE if detach else None)
    if exit_code and store and request.marker:
        store.delete_file(request.marker)
        if is_new_directory and store.has_entry("") and not store.list_names():  # A rejected job leaves no directory.
            Path(store.root).rmdir()
    return exit_code


def copy_job_code(file: Path | None, directory: Path) -> None:
    """Copy only raysweep, the experiment `file` and the sibling modules that it imports to `directory`."""
    shutil.copytree(PACKAGE_DIRECTORY, directory / "raysweep", ignore=shutil.ignore_patterns("__pycache__"))
    # The dist-info directory lets importlib.metadata find the copy's requirements.
    lines = ["Metadata-Version: 2.1", "Name: raysweep", f"Version: {VERSION}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in metadata.requires("raysweep") or []]
    dist_info = directory / f"raysweep-{VERSION}.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("\n".join(lines) + "\n")
    if file is not None:
        for source in collect_imports(file)[0]:
            destination = directory / source.relative_to(file.parent)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination)


def _resolve_paths(options: Options) -> tuple[Options, dict[str, str]]:
    """Return `options` with absolute paths, because a job has its own working directory, and the input paths."""
    paths: dict[str, str] = {}
    if data := _find_local_path(options.data):
        options, paths["--data"] = replace(options, data=data), data
    if checkpoint := _find_local_path(options.set.get("checkpoint")):
        options, paths["The checkpoint"] = replace(options, set={**options.set, "checkpoint": checkpoint}), checkpoint
    if options.warm_start is not None and "://" not in os.fspath(options.warm_start):
        if earlier_run := _find_local_path(options.warm_start):
            paths["--warm-start"] = earlier_run
        options = replace(options, warm_start=Store.from_location(options.warm_start).root)
    if options.out is not None and "://" not in os.fspath(options.out):
        options = replace(options, out=Store.from_location(options.out).root)
    return options, paths


def _find_local_path(value: object) -> str | None:
    """Return None unless `value` is an existing path. It may be a Hub ID or a path on the cluster."""
    if not value or not isinstance(value, str):
        return None
    path = Path(value).expanduser().absolute()
    return str(path) if path.exists() else None
