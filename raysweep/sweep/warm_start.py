"""Copying an earlier run's best configurations to a new run's metadata, so that resuming never reads that run again."""

import os

from raysweep.config.errors import SweepError
from raysweep.search.warm_start import list_best_configs
from raysweep.storage.metadata import WarmStart
from raysweep.storage.reader import load_run
from raysweep.storage.store import Store
from raysweep.storage.writer import RunWriter


def attach_warm_start(writer: RunWriter, location: str | os.PathLike[str] | None) -> None:
    """Read the run at `location` unless `writer` has trials, in which case it must have been started from that run."""
    if location is None:
        return
    progress, source = writer.metadata.progress, Store.from_location(location)
    stored = progress.warm_start
    if source.root == writer.store.root:
        raise SweepError(f"--warm-start and --out are both {source.location}. Choose another --out.")
    if stored and (stored.root == source.root or stored.location == source.location):
        return
    if writer.records:
        started_with = f"with --warm-start {stored.location}" if stored else "without --warm-start"
        raise SweepError(
            f"{writer.location} was started {started_with}. Omit --warm-start to resume it, or choose another --out."
        )
    if writer.metadata.experiment.searcher == "grid":
        raise SweepError("--warm-start needs the searcher kriging, hyperopt or random, not grid.")
    try:
        run = load_run(location)
    except SweepError as error:
        raise SweepError(f"--warm-start {error}") from error
    summary = run.read_final_summary()
    configs = list_best_configs(run.records, run.objective, summary.best.trial if summary else None)
    if not configs:
        raise SweepError(f"--warm-start {source.location} has no search trial with a valid score.")
    progress.warm_start = WarmStart(
        location=source.location, root=source.root, searched_names=list(run.metadata.experiment.space), configs=configs
    )
