"""The cluster's nodes as Ray reports them, and the wait for an autoscaler to add one that can run a trial."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ray

from raysweep.config.errors import SweepError
from raysweep.report.formatting import format_count, format_duration
from raysweep.training.resources import TrialResources
from raysweep.tuning.compat import get_infeasible_requests

NODE_TIMEOUT_SECONDS = 1800.0
"""How long a sweep waits while no node can run a trial."""
NODE_ID_LABEL = "ray.io/node-id"
UNITS_PER_GPU = 10_000
"""Ray rounds a GPU fraction down to a whole number of these units."""


@dataclass(frozen=True, kw_only=True)
class Node:
    id: str = ""
    host: str = ""
    cpus: float
    gpus: float = 0
    memory_bytes: float = 0
    """The host memory that is available to workers."""
    is_managed: bool = False
    """Whether the cluster launcher or KubeRay started the node, in which case an autoscaler may add others."""

    def count_slots(self, resources: TrialResources) -> int:
        """Return the number of concurrent trials with `resources` that fit on this node."""
        cpu_slot_count = int(self.cpus // resources.cpus)
        if not resources.gpus:
            return cpu_slot_count
        # Fractions pack within a device, never across two.
        return min(cpu_slot_count, int(self.gpus) * (UNITS_PER_GPU // int(resources.gpus * UNITS_PER_GPU)))

    def list_device_slot_counts(self, resources: TrialResources) -> list[int]:
        """Divide the node's slots evenly among its GPUs. A GPU that gets no slot is omitted."""
        slot_count, gpu_count = self.count_slots(resources), int(self.gpus)
        return [len(range(index, slot_count, gpu_count)) for index in range(min(gpu_count, slot_count))]


def list_alive_nodes() -> list[Node]:
    return [
        Node(
            id=node["NodeID"],
            host=node["NodeManagerAddress"],
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            memory_bytes=node["Resources"].get("memory", 0),
            is_managed="ray.io/node-group" in node["Labels"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def wait_for_usable_nodes(resources: TrialResources, log_message: Callable[[str], None]) -> list[Node]:
    """Return the nodes that can run a trial. Raise SweepError for an infeasible request, which Ray queues forever."""
    demand_task, deadline = None, time.monotonic() + NODE_TIMEOUT_SECONDS
    try:
        while True:
            nodes = list_alive_nodes()
            if usable_nodes := [node for node in nodes if node.count_slots(resources)]:
                return usable_nodes
            if not any(node.is_managed for node in nodes):
                raise _make_infeasible_error("No node can run", resources, nodes)
            if demand_task is None:
                log_message(
                    f"No node can run a trial with {_format_resources(resources)} yet. "
                    "Waiting for the autoscaler to add one: see `ray status`."
                )
                demand_task = submit_demand_task(resources)
            if time.monotonic() >= deadline:
                raise SweepError(
                    f"The autoscaler added no node for a trial with {_format_resources(resources)} in "
                    f"{format_duration(NODE_TIMEOUT_SECONDS)}. See `ray status` for failed launches, then rerun the "
                    "command."
                )
            time.sleep(0.5)
            if _is_infeasible(resources):
                raise _make_infeasible_error("The autoscaler can add no node for", resources, nodes)
    finally:
        if demand_task is not None:
            ray.cancel(demand_task)


def submit_demand_task(resources: TrialResources) -> ray.ObjectRef:
    """Submit an empty task with a trial's resources. The autoscaler counts it as demand while it is queued.

    `request_resources` would overwrite other users' requests, and persist after the driver is killed.
    """
    return ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(lambda: None).remote()


def _is_infeasible(resources: TrialResources) -> bool:
    return any(
        bundle.get("CPU") == resources.cpus
        and math.isclose(bundle.get("GPU", 0), resources.gpus, abs_tol=2 / UNITS_PER_GPU)
        for bundle in get_infeasible_requests()
    )


def _format_resources(resources: TrialResources | Node) -> str:
    return f"{format_count(resources.cpus, 'CPU')} and {format_count(resources.gpus, 'GPU')}"


def _make_infeasible_error(prefix: str, resources: TrialResources, nodes: Sequence[Node]) -> SweepError:
    node_counts = Counter(map(_format_resources, nodes))
    node_summary = "; ".join(f"{count} with {description}" for description, count in node_counts.most_common())
    return SweepError(
        f"{prefix} a trial with {_format_resources(resources)}. Nodes: {node_summary}. "
        "Lower --cpus-per-trial or --gpus-per-trial, or add a node."
    )
