"""Slot counts and timeouts, on mock nodes."""

from types import SimpleNamespace

import pytest
import ray

from raysweep import SweepError
from raysweep.training.resources import TrialResources
from raysweep.tuning import capacity, nodes
from raysweep.tuning.capacity import CapacityMonitor
from raysweep.tuning.nodes import Node

GB = 10**9


@pytest.fixture
def create_monitor(monkeypatch):
    monkeypatch.setattr(capacity, "list_alive_nodes", list)

    def create_with_nodes(usable_nodes, max_slot_count=None):
        inventory = SimpleNamespace(list_usable_nodes=lambda _: usable_nodes)
        return CapacityMonitor(
            TrialResources(), inventory, target_slot_count=20, max_slot_count=max_slot_count, log_message=print
        )

    return create_with_nodes


@pytest.mark.parametrize(("gigabytes", "expected"), [(0.5, 16), (2, 3 + 8), (20, 1 + 2), (500, 1 + 1)])
def test_memory_limits_slots_per_node(create_monitor, gigabytes, expected):
    monitor = create_monitor([Node(cpus=8, memory_bytes=8 * GB), Node(cpus=8, memory_bytes=64 * GB)])
    monitor.require_trial_memory(gigabytes * GB)
    assert monitor.get_slot_count() == expected


def test_max_slot_count_limits_slots_and_autoscaler_demand(create_monitor):
    monitor = create_monitor([Node(cpus=8, memory_bytes=64 * GB)], max_slot_count=3)
    assert (monitor.get_slot_count(), monitor.target_slot_count) == (3, 3)


def test_wait_for_replacement_node_times_out(create_monitor, monkeypatch):
    assert create_monitor([]).get_slot_count() == 1
    monkeypatch.setattr(capacity, "NODE_TIMEOUT_SECONDS", 0)
    with pytest.raises(SweepError, match="No node that can run a trial joined the cluster"):
        create_monitor([]).get_slot_count()


def test_wait_for_autoscaler_times_out_and_cancels_demand(monkeypatch):
    canceled_tasks = []
    monkeypatch.setattr(nodes, "NODE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(nodes, "list_alive_nodes", lambda: [Node(cpus=0, is_managed=True)])
    monkeypatch.setattr(nodes, "submit_demand_task", lambda _: "demand")
    monkeypatch.setattr(ray, "cancel", canceled_tasks.append)
    with pytest.raises(SweepError, match="The autoscaler added no node for a trial with 1 CPU and 0 GPUs in "):
        nodes.wait_for_usable_nodes(TrialResources(), print)
    assert canceled_tasks == ["demand"]
