"""The cluster's nodes, with only the GPUs and the memory that trials can use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import ray

from raysweep.data.host_limits import get_available_memory_bytes
from raysweep.training.resources import TrialResources
from raysweep.tuning.gpu_probe import GpuProbe, probe_gpus
from raysweep.tuning.node_checks import NodeValidator, run_on_nodes
from raysweep.tuning.nodes import Node, list_alive_nodes
from raysweep.tuning.private_ray import HIDE_GPUS_VARIABLE
from raysweep.tuning.processes import measure_worker_memory_bytes


class NodeInventory:
    """Validates each node, and probes its GPUs, the first time that it is listed."""

    def __init__(
        self, validator: NodeValidator, log_message: Callable[[str], None], *, is_private: bool, requires_cuda: bool
    ) -> None:
        """`is_private` means that this process started Ray, so the workers on its node share its environment."""
        self.validator, self.log_message, self.requires_cuda = validator, log_message, requires_cuda
        self.gpu_probes: dict[str, GpuProbe] = {}
        self._private_node_id = ray.get_runtime_context().get_node_id() if is_private else None
        self._private_memory_bytes = get_available_memory_bytes() + measure_worker_memory_bytes()
        if self._private_node_id:
            validator.validated_node_ids.add(self._private_node_id)

    def list_usable_nodes(self, resources: TrialResources) -> list[Node]:
        """Return the nodes that can run a trial with `resources`. Raise SweepError if one fails validation."""
        nodes = [node for node in list_alive_nodes() if node.count_slots(resources)]
        self.validator.validate_nodes(nodes)
        if resources.gpus and self.requires_cuda:
            self._probe_nodes([node for node in nodes if node.id not in self.gpu_probes])
            nodes = [node for node in nodes if node.id in self.gpu_probes and not self.gpu_probes[node.id].error]
        return [
            replace(node, memory_bytes=self._private_memory_bytes) if node.id == self._private_node_id else node
            for node in nodes
        ]

    def list_unusable_gpu_node_ids(self) -> list[str]:
        return [node_id for node_id, probe in self.gpu_probes.items() if probe.error]

    def _probe_nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.id == self._private_node_id:
                self.gpu_probes[node.id] = probe_gpus(int(node.gpus))
        remote_nodes = [node for node in nodes if node.id != self._private_node_id]
        for gpu_count in {node.gpus for node in remote_nodes}:
            # The task sees every GPU without reserving one, so it does not wait for other jobs.
            for node, probe in run_on_nodes(
                [node for node in remote_nodes if node.gpus == gpu_count],
                partial(probe_gpus, int(gpu_count)),
                runtime_env={"env_vars": {HIDE_GPUS_VARIABLE: "0"}},
                max_calls=1,
            ):
                self.gpu_probes[node.id] = probe
                if probe.error:
                    self.log_message(f"The GPUs of node {node.host} are not used: {probe.error}.")
