"""The pool of workers that a run's profiling, preprocessing, trials and scoring share."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import ray
import torch

from raysweep.config.errors import SweepError, get_first_line
from raysweep.data.cache import CachedArray
from raysweep.training.resources import TrialResources
from raysweep.training.workers import Item, Result
from raysweep.tuning.capacity import Capacity
from raysweep.tuning.node_cache import NodeCache
from raysweep.tuning.ray_errors import get_last_line
from raysweep.tuning.worker_actor import MapRequest
from raysweep.tuning.worker_group import MAX_RETRIES, WorkerGroup

MAX_PENDING_ITEMS_PER_WORKER = 3
"""Bounds the results that the object store holds."""


class WorkerPool:
    """The cluster as `slot_count` identical workers. They hold their resources until the `with` block exits."""

    def __init__(
        self,
        *,
        resources: TrialResources,
        capacity: Capacity,
        log_message: Callable[[str], None],
        preload: object = None,
    ) -> None:
        """See WorkerGroup for `preload`."""
        self.resources, self.capacity = resources, capacity
        self.node_cache = NodeCache.from_driver()
        self.worker_group = WorkerGroup(resources, capacity, preload=preload, log_message=log_message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.worker_group.kill_workers()

    @property
    def slot_count(self) -> int:
        return self.capacity.get_slot_count()

    def require_trial_memory(self, memory_bytes: int) -> None:
        """Keep only as many workers as have `memory_bytes` of host memory each. No trial may be running."""
        self.capacity.require_trial_memory(memory_bytes)
        self.worker_group.kill_workers(keep_count=self.slot_count)

    def start_workers(self, max_count: int) -> None:
        """Start up to `max_count` workers in the background. Any others start on demand."""
        self.worker_group.request_workers(min(self.slot_count, max_count))

    def wait_for_workers(self, max_count: int) -> None:
        """Block until up to `max_count` workers have started. Raise SweepError if they cannot."""
        self.worker_group.wait_for_workers(min(self.slot_count, max_count))

    def map_items(
        self, function: Callable[[Item, torch.device], Result], items: Sequence[Item], arrays: Sequence[CachedArray]
    ) -> Iterator[Result]:
        """Call `function` on each item, on nodes that have `arrays`, and yield the results in order."""
        request_ref = ray.put(MapRequest(function=function, arrays=arrays, node_cache=self.node_cache))
        result_count, failure_count = 0, 0
        while remaining_items := items[result_count:]:
            try:
                for result in self._iter_results(request_ref, remaining_items):
                    if isinstance(result, SweepError):
                        raise result
                    result_count += 1
                    yield result
            except ray.exceptions.RayTaskError as error:
                raise SweepError(f"A Ray worker cannot deserialize its input: {get_last_line(error)}") from error
            except ray.exceptions.RayError as error:
                failure_count += 1
                if failure_count > MAX_RETRIES:
                    raise SweepError(f"A Ray worker was lost {failure_count} times: {get_first_line(error)}") from error

    def _iter_results(self, request_ref: ray.ObjectRef, items: Sequence[Item]) -> Iterator[Any]:
        workers = self.worker_group.wait_for_workers(min(self.slot_count, len(items)))
        pending_results: deque[ray.ObjectRef] = deque()
        for index, item in enumerate(items):
            pending_results.append(workers[index % len(workers)].map_item.remote([request_ref], item))
            if len(pending_results) == MAX_PENDING_ITEMS_PER_WORKER * len(workers):
                yield ray.get(pending_results.popleft())
        while pending_results:
            yield ray.get(pending_results.popleft())
