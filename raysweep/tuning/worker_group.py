"""The lifecycle of the worker actors: start, health check, replacement and termination."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raysweep.config.errors import SweepError, get_first_line
from raysweep.report.formatting import format_count
from raysweep.training.resources import TrialResources
from raysweep.tuning.capacity import Capacity
from raysweep.tuning.compat import is_constructor_error, make_trial_actor_class
from raysweep.tuning.placement import Reservation, WorkerPlacement
from raysweep.tuning.ray_errors import get_last_line
from raysweep.tuning.worker_actor import SweepWorker

MAX_PROFILING_WORKERS = 2
MAX_RETRIES = 3
START_TIMEOUT_SECONDS = 30.0
RESOURCE_CHECK_SECONDS = 5.0
"""How long after a worker's creation, and then how often, to check whether it is waiting for resources."""

ReservedWorkers = dict[ActorHandle, Reservation]


def describe_worker_error(error: BaseException) -> str:
    return get_last_line(error) if is_constructor_error(error) else get_first_line(error)


def start_worker(
    actor_class: Any, resources: TrialResources, reservation: Reservation, module_names: Sequence[str] = ()
) -> ActorHandle:
    # As in Tune, a placement group confines the Ray tasks that a user's loop launches to the sweep's resources.
    strategy = PlacementGroupSchedulingStrategy(
        reservation.placement_group, placement_group_bundle_index=0, placement_group_capture_child_tasks=True
    )
    options = actor_class.options(num_cpus=resources.cpus, num_gpus=resources.gpus, scheduling_strategy=strategy)
    worker: ActorHandle = options.remote(resources, module_names)
    return worker


class WorkerGroup:
    """Each worker is idle, awaiting a health check (the first of which includes its startup), or acquired."""

    def __init__(
        self, resources: TrialResources, capacity: Capacity, *, preload: object, log_message: Callable[[str], None]
    ) -> None:
        """Workers import the modules that `preload` refers to at startup."""
        self.resources, self.capacity, self.log_message = resources, capacity, log_message
        self.idle_workers: list[ActorHandle] = []
        self.health_checks: dict[ray.ObjectRef, ActorHandle] = {}
        self._placement = WorkerPlacement(resources, capacity)
        self._preload_ref = ray.put(preload)
        self._actor_class = make_trial_actor_class(SweepWorker)
        self._reservations: ReservedWorkers = {}
        self._next_resource_check_time = 0.0
        self._is_wait_logged = False
        self._started_workers: set[ActorHandle] = set()
        self._start_failure_count = 0
        """Workers that died during startup since one last started."""

    def request_workers(self, count: int) -> None:
        """Start workers until `count` are idle or awaiting a health check, or every slot has one. Does not block."""
        for _ in range(count - len(self.idle_workers) - len(self.health_checks)):
            if len(self._reservations) >= self.capacity.get_slot_count():
                break
            if (reservation := self._placement.acquire_slot()) is None:
                break
            self._add_worker(start_worker(self._actor_class, self.resources, reservation), reservation)

    def adopt_workers(self, early_workers: ReservedWorkers) -> None:
        """Take over workers that were started with the same resources."""
        for worker, reservation in early_workers.items():
            self._placement.reservations.append(reservation)
            self._add_worker(worker, reservation)

    def wait_for_workers(self, count: int) -> list[ActorHandle]:
        """Return `count` healthy idle workers, or those available START_TIMEOUT_SECONDS after the first one.

        There may be fewer if another job holds the resources or a node was lost.
        """
        self.check_idle_workers()
        while not self.idle_workers:
            self.request_workers(count)
            self.collect_health_checks(timeout_seconds=RESOURCE_CHECK_SECONDS)
            self.log_resource_wait()
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while len(self.idle_workers) < count and (remaining_seconds := deadline - time.monotonic()) > 0:
            self.request_workers(count)
            self.collect_health_checks(timeout_seconds=min(remaining_seconds, RESOURCE_CHECK_SECONDS))
            self.log_resource_wait()
        workers = [self.acquire_worker() for _ in range(min(count, len(self.idle_workers)))]
        self.idle_workers[:0] = workers
        return workers

    def log_resource_wait(self) -> None:
        """Log once if the nodes have slots for more workers, but Ray cannot reserve them."""
        if self._is_wait_logged or time.monotonic() < self._next_resource_check_time:
            return
        self._next_resource_check_time = time.monotonic() + RESOURCE_CHECK_SECONDS
        expected_count = min(self.capacity.get_slot_count(), len(self._reservations))
        starting = {self._reservations[worker] for worker in set(self.health_checks.values()) - self._started_workers}
        pending_count = sum(reservation.worker_count for reservation in starting if reservation.is_pending)
        if (waiting_count := expected_count - (len(self._reservations) - pending_count)) > 0:
            self._is_wait_logged = True
            self.log_message(
                f"Waiting for resources for {waiting_count} of {format_count(expected_count, 'worker')}: another job "
                "holds them, or a node has left. See `ray status`."
            )

    def acquire_worker(self) -> ActorHandle:
        """Return an idle worker on the GPU that has the fewest acquired workers."""
        unacquired = Counter(
            self._reservations[worker] for worker in (*self.idle_workers, *self.health_checks.values())
        )
        worker = min(
            self.idle_workers,
            key=lambda idle: self._reservations[idle].worker_count - unacquired[self._reservations[idle]],
        )
        self.idle_workers.remove(worker)
        return worker

    def release_worker(self, worker: ActorHandle) -> None:
        self.health_checks[worker.is_healthy.remote()] = worker

    def check_idle_workers(self) -> None:
        """Send a health check to every idle worker. Ray reports an actor's death only to its next call."""
        while self.idle_workers:
            self.release_worker(self.idle_workers.pop(0))

    def collect_health_checks(self, *, timeout_seconds: float) -> None:
        """Wait for a health check to finish. Then mark each worker that passed as idle, and kill each that failed."""
        checks = list(self.health_checks)
        ray.wait(checks, timeout=timeout_seconds)
        for check in ray.wait(checks, num_returns=len(checks), timeout=0)[0]:
            worker = self.health_checks.pop(check)
            try:
                is_healthy = ray.get(check)
            except ray.exceptions.RayError as error:
                is_healthy = False
                if worker not in self._started_workers:
                    self._record_start_failure(error)
            if not is_healthy:
                self._kill_worker(worker)
                continue
            self.idle_workers.append(worker)
            if worker not in self._started_workers:
                self._started_workers.add(worker)
                self._start_failure_count = 0

    def kill_workers(self, *, keep_count: int = 0) -> None:
        """Kill all workers but the `keep_count` oldest, and free their resources."""
        workers = set(list(self._reservations)[keep_count:])
        self.idle_workers = [worker for worker in self.idle_workers if worker not in workers]
        self.health_checks = {check: worker for check, worker in self.health_checks.items() if worker not in workers}
        for worker in workers:
            self._kill_worker(worker)

    def _add_worker(self, worker: ActorHandle, reservation: Reservation) -> None:
        self._reservations[worker] = reservation
        self.health_checks[worker.preload_modules.remote([self._preload_ref])] = worker
        self._next_resource_check_time = time.monotonic() + RESOURCE_CHECK_SECONDS

    def _kill_worker(self, worker: ActorHandle) -> None:
        if ray.is_initialized():
            ray.kill(worker)
        self._placement.release_slot(self._reservations.pop(worker))

    def _record_start_failure(self, error: Exception) -> None:
        self._start_failure_count += 1
        is_preload_error = isinstance(error, ray.exceptions.RayTaskError)
        is_deterministic = (is_preload_error or is_constructor_error(error)) and not self._started_workers
        if is_deterministic or self._start_failure_count > MAX_RETRIES * max(len(self._reservations), 2):
            cause = get_last_line(error) if is_preload_error else describe_worker_error(error)
            raise SweepError(f"A Ray worker failed to start: {cause}") from error
