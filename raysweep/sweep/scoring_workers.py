"""Choosing where the selected models are scored."""

from collections.abc import Iterator
from contextlib import contextmanager

from raysweep.training.device import limit_torch_threads
from raysweep.training.workers import InProcessWorkers, Workers
from raysweep.tuning.workers import WorkerPool


@contextmanager
def select_scoring_workers(pool: WorkerPool, model_count: int, *, is_local: bool) -> Iterator[Workers]:
    """A worker scores one model on its own cores. If that would leave cores idle, the driver scores on all of them."""
    if is_local and not pool.resources.gpus and model_count < pool.slot_count:
        with limit_torch_threads(pool.slot_count * pool.resources.cpus):
            yield InProcessWorkers()
    else:
        yield pool
