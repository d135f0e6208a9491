"""The number of concurrent trials that the cluster can run as nodes join and leave."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import ray

from raysweep.config.errors import SweepError
from raysweep.report.formatting import format_bytes, format_count, format_duration
from raysweep.training.resources import TrialResources
from raysweep.tuning.nodes import NODE_ID_LABEL, NODE_TIMEOUT_SECONDS, Node, list_alive_nodes, submit_demand_task

if TYPE_CHECKING:  # It imports torch.
    from raysweep.tuning.node_inventory import NodeInventory

REFRESH_INTERVAL_SECONDS = 2.0
MIN_TRIAL_MEMORY_BYTES = 256 * 2**20
"""Assumed for a worker whose trials have not been profiled."""
USABLE_MEMORY_FRACTION = 0.9
"""The remainder is a margin for peaks between measurements, and for the driver's growth."""


class Capacity(Protocol):
    """How many workers a pool may have, and where."""

    def get_slot_count(self) -> int: ...

    def get_node_labels(self) -> Mapping[str, str]:
        """Return the label selector of the nodes on which workers may start."""

    def list_device_slot_counts(self) -> list[int]:
        """Return the slots of each GPU that workers are spread over, or an empty list if Ray places them."""

    def require_trial_memory(self, memory_bytes: int) -> None:
        """Lower the slot count, if necessary, so that each trial has `memory_bytes` of host memory."""


@dataclass(frozen=True, kw_only=True)
class FixedCapacity:
    slot_count: int
    node_labels: Mapping[str, str] = field(default_factory=dict)

    def get_slot_count(self) -> int:
        return self.slot_count

    def get_node_labels(self) -> Mapping[str, str]:
        return self.node_labels

    def list_device_slot_counts(self) -> list[int]:
        return []

    def require_trial_memory(self, memory_bytes: int) -> None:
        pass


class CapacityMonitor:
    """The capacity of the nodes that are alive. It requests more nodes from an autoscaler."""

    def __init__(
        self,
        resources: TrialResources,
        inventory: "NodeInventory",
        *,
        target_slot_count: int,
        max_slot_count: int | None,
        log_message: Callable[[str], None],
    ) -> None:
        self.resources, self.inventory, self.log_message = resources, inventory, log_message
        self.max_slot_count = max_slot_count or math.inf
        self.target_slot_count = int(min(target_slot_count, self.max_slot_count))
        self.trial_memory_bytes = MIN_TRIAL_MEMORY_BYTES
        self.demand_tasks: list[ray.ObjectRef] = []
        self.nodes = inventory.list_usable_nodes(resources)
        self.last_refresh_time = -math.inf
        self.no_node_start_time: float | None = None
        # Decided once, because a GPU on which workers hold fractions cannot be reserved as a whole.
        self.is_spreading = 0 < resources.gpus <= 0.5 and any(node.gpus > 1 for node in self.nodes)

    def get_slot_count(self) -> int:
        """Return at least 1, so that with no usable node one trial waits in Ray's queue for a node to join."""
        if time.monotonic() - self.last_refresh_time >= REFRESH_INTERVAL_SECONDS:
            self._refresh_nodes()
            self.last_refresh_time = time.monotonic()
        return max(self._count_slots(), 1)

    def get_node_labels(self) -> Mapping[str, str]:
        excluded_ids = self.inventory.list_unusable_gpu_node_ids() if self.resources.gpus else []
        return {NODE_ID_LABEL: f"!in({','.join(excluded_ids)})"} if excluded_ids else {}

    def list_device_slot_counts(self) -> list[int]:
        if not self.is_spreading:
            return []
        return [count for node in self.nodes for count in node.list_device_slot_counts(self.resources)] or [1]

    def require_trial_memory(self, memory_bytes: int) -> None:
        previous_count = self._count_slots()
        self.trial_memory_bytes = max(self.trial_memory_bytes, memory_bytes)
        if (slot_count := self._count_slots()) < previous_count:
            available_bytes = int(sum(node.memory_bytes for node in self.nodes))
            self.log_message(
                f"Memory limits the sweep to {format_count(slot_count, 'concurrent trial')} instead of "
                f"{previous_count}: each needs {format_bytes(memory_bytes)}, and {format_bytes(available_bytes)} "
                "is available."
            )

    def _count_slots(self) -> int:
        return int(min(sum(map(self._count_node_slots, self.nodes)), self.max_slot_count))

    def _count_node_slots(self, node: Node) -> float:
        memory_slot_count = USABLE_MEMORY_FRACTION * node.memory_bytes // self.trial_memory_bytes
        return min(node.count_slots(self.resources), max(memory_slot_count, 1))

    def _refresh_nodes(self) -> None:
        previous_count = self._count_slots()
        self.nodes = self.inventory.list_usable_nodes(self.resources)
        if (slot_count := self._count_slots()) != previous_count:
            self.log_message(
                f"The cluster can now run {format_count(slot_count, 'concurrent trial')}."
                if slot_count
                else "No node can run a trial now. Waiting for one to join."
            )
        self._check_node_timeout()
        if any(node.is_managed for node in list_alive_nodes()):
            self._update_demand(max(self.target_slot_count - slot_count, 0))

    def _check_node_timeout(self) -> None:
        self.no_node_start_time = None if self.nodes else self.no_node_start_time or time.monotonic()
        if self.no_node_start_time and time.monotonic() - self.no_node_start_time >= NODE_TIMEOUT_SECONDS:
            raise SweepError(
                f"No node that can run a trial joined the cluster in {format_duration(NODE_TIMEOUT_SECONDS)}. "
                "See `ray status`, and rerun the command to resume."
            )

    def _update_demand(self, missing_slot_count: int) -> None:
        """Workers are requested only for existing slots, so they alone would never scale the cluster up."""
        if self.demand_tasks:
            _, self.demand_tasks = ray.wait(self.demand_tasks, num_returns=len(self.demand_tasks), timeout=0)
        while len(self.demand_tasks) < missing_slot_count:
            self.demand_tasks.append(submit_demand_task(self.resources))
        while len(self.demand_tasks) > missing_slot_count:
            ray.cancel(self.demand_tasks.pop())
