"""Give Tune running workers in place of resources for new actors."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle

from raysweep.tuning.compat import make_hosted_actor_class
from raysweep.tuning.worker_group import WorkerGroup


@dataclass
class AcquiredWorker:
    """Implements Ray's AcquiredResources."""

    resource_request: object
    worker: ActorHandle

    def annotate_remote_entities(self, entities: list[Any]) -> list[Any]:
        return [make_hosted_actor_class(actor_class, self.worker) for actor_class in entities]


class WorkerResourceManager:
    """Implements Ray's ResourceManager for one Tuner. All requests are for the same resources, so it counts them."""

    def __init__(self, worker_group: WorkerGroup) -> None:
        self.worker_group = worker_group
        self.request_count = 0
        worker_group.check_idle_workers()

    def request_resources(self, resource_request: object) -> None:
        self.request_count += 1
        self.worker_group.request_workers(self.request_count)

    def cancel_resource_request(self, resource_request: object) -> None:
        self.request_count -= 1

    def get_resource_futures(self) -> list[ray.ObjectRef]:
        self.worker_group.log_resource_wait()  # Tune calls only this method while it waits.
        return list(self.worker_group.health_checks)

    def update_state(self) -> None:
        self.worker_group.collect_health_checks(timeout_seconds=0)
        self.worker_group.request_workers(self.request_count)

    def has_resources_ready(self, resource_request: object) -> bool:
        return bool(self.worker_group.idle_workers)

    def acquire_resources(self, resource_request: object) -> AcquiredWorker:
        self.request_count -= 1
        return AcquiredWorker(resource_request=resource_request, worker=self.worker_group.acquire_worker())

    def free_resources(self, acquired_resource: AcquiredWorker) -> None:
        self.worker_group.release_worker(acquired_resource.worker)

    def clear(self) -> None:
        self.request_count = 0
