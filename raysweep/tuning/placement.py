"""The placement groups that hold the workers' resources.

Ray fills one GPU with fractions before it uses the next, and has no option to select a device. To spread workers, each
GPU is therefore reserved as a whole, and its workers share that placement group. Otherwise each worker has its own.
"""

from collections import Counter
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup

from raysweep.training.resources import TrialResources
from raysweep.tuning.capacity import Capacity


@dataclass(eq=False, kw_only=True)
class Reservation:
    placement_group: PlacementGroup
    slot_count: int
    worker_count: int = 0

    @property
    def is_pending(self) -> bool:
        """Whether Ray has not found free resources for the placement group."""
        return bool(ray.util.placement_group_table(self.placement_group)["state"] != "CREATED")


class WorkerPlacement:
    def __init__(self, resources: TrialResources, capacity: Capacity) -> None:
        self.resources, self.capacity = resources, capacity
        self.reservations: list[Reservation] = []

    def acquire_slot(self) -> Reservation | None:
        """Return the reservation in which to start a worker, or None if every GPU is full."""
        device_slot_counts = self.capacity.list_device_slot_counts()
        if not device_slot_counts:
            reservation = self._create_reservation(slot_count=1, gpus=self.resources.gpus)
        elif len(self.reservations) < len(device_slot_counts):
            unreserved = Counter(device_slot_counts) - Counter(other.slot_count for other in self.reservations)
            reservation = self._create_reservation(slot_count=max(unreserved), gpus=1)
        elif available := [other for other in self.reservations if other.worker_count < other.slot_count]:
            reservation = min(available, key=lambda other: other.worker_count)
        else:
            return None
        reservation.worker_count += 1
        return reservation

    def release_slot(self, reservation: Reservation) -> None:
        reservation.worker_count -= 1
        if not reservation.worker_count:
            self.reservations.remove(reservation)
            if ray.is_initialized():
                ray.util.remove_placement_group(reservation.placement_group)

    def _create_reservation(self, *, slot_count: int, gpus: float) -> Reservation:
        placement_group = ray.util.placement_group(
            [{"CPU": slot_count * self.resources.cpus, "GPU": gpus}],
            bundle_label_selector=[dict(self.capacity.get_node_labels())],
        )
        self.reservations.append(Reservation(placement_group=placement_group, slot_count=slot_count))
        return self.reservations[-1]
