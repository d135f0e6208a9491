"""Verify that a node has the packages, the data and access to the run directory before it runs a trial."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysweep.config.errors import SweepError
from raysweep.config.requirements import Requirements, get_requirements
from raysweep.storage.store import Store
from raysweep.tuning.ray_errors import get_last_line

if TYPE_CHECKING:  # It imports torch, which the processes that run these checks do not need.
    from raysweep.tuning.nodes import Node


@dataclass(kw_only=True)
class NodeValidator:
    store: Store
    needs_write_access: bool
    experiment_file: Path | None
    data_path: Path | None
    """A path that trials read directly, not through the cache."""
    validated_node_ids: set[str] = field(default_factory=set)

    def validate_nodes(self, nodes: Sequence["Node"]) -> None:
        """Raise SweepError if a node fails a check. Nodes that passed earlier are skipped."""
        if not (nodes := [node for node in nodes if node.id not in self.validated_node_ids]):
            return
        find_missing = partial(Requirements.find_missing, get_requirements(self.experiment_file))
        for node, missing_packages in run_on_nodes(nodes, find_missing):
            if missing_packages:
                raise SweepError(f"Node {node.host} lacks {', '.join(missing_packages)}. Install that on every node.")
        for node, has_data in run_on_nodes(nodes, self.data_path.exists) if self.data_path else []:
            if not has_data:
                raise SweepError(
                    f"Node {node.host} has no {self.data_path}, and a LoopTask reads --data on the node that runs it. "
                    "Move the data to a directory that every node shares."
                )
        marker = self.store.write_marker() if self.needs_write_access else None
        try:
            for node, storage_error in run_on_nodes(nodes, partial(_find_storage_error, self.store, marker)):
                if storage_error:
                    raise SweepError(
                        f"Node {node.host} cannot access {self.store.location}: {storage_error}. --out must be a "
                        "directory that every node shares, or an s3:// URI that every node has credentials for."
                    )
        finally:
            if marker:
                self.store.delete_file(marker)
        self.validated_node_ids |= {node.id for node in nodes}


def _find_storage_error(store: Store, marker: str | None) -> str | None:
    """Without this check, the error would surface at a trial's first checkpoint, after its training."""
    try:
        if marker is None:
            store.list_names()
        elif store.has_entry(marker):
            store.delete_file(store.write_marker())
        else:
            return "files that the driver writes there are not visible"
    except (OSError, SweepError) as error:
        return " ".join(str(error.__cause__ or error).split()).rstrip(".")
    return None


def run_on_nodes(
    nodes: Sequence["Node"], function: Callable[[], Any], **task_options: Any
) -> Iterator[tuple["Node", Any]]:
    """Yield each node that is still alive with the result of `function` there."""
    remote_function = ray.remote(num_cpus=0, **task_options)(lambda: function())
    strategies = (NodeAffinitySchedulingStrategy(node.id, soft=False) for node in nodes)
    result_refs = [remote_function.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    for node, result_ref in zip(nodes, result_refs, strict=True):
        try:
            result = ray.get(result_ref)
        except (ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError):
            continue  # The node has left the cluster.
        except ray.exceptions.RayError as error:
            raise SweepError(f"Node {node.host} cannot run raysweep: {get_last_line(error)}") from error
        yield node, result
