"""A discrete-event simulation of one search on recorded curves."""

import heapq
import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from simulation.curves import CurveTask, Point


class Policy(Protocol):
    def select_next_trial(self) -> tuple[int, Point]:
        """Return the number and the point of a new or paused trial, for a free worker."""

    def set_trial_length(self, trial: int, epochs: float) -> None:
        """Receive the number of epochs of a new trial's configuration, before its first report."""
        return  # The peers' rungs are at fixed epochs.

    def process_report(self, trial: int, epoch: float, loss: float, *, is_last: bool) -> bool:
        """Return whether the trial continues. `loss` is its best so far, or NaN if it has diverged."""


def simulate_search(task: CurveTask, policy: Policy, worker_count: int) -> Iterator[tuple[float, float]]:
    """Yield the total epochs of all workers and the best loss after each evaluation, until the table is exhausted."""
    is_used = np.zeros(len(task.points), dtype=bool)
    rows: dict[int, int] = {}
    steps: dict[int, int] = {}
    running: list[tuple[float, int]] = []
    now, best_loss, is_exhausted = 0.0, math.inf, False

    def schedule_evaluation(trial: int) -> None:
        epochs, step = task.epochs[rows[trial]], steps[trial]
        heapq.heappush(running, (now + epochs[step] - (epochs[step - 1] if step else 0), trial))

    while running or not is_exhausted:
        if len(running) < worker_count and not is_exhausted:
            trial, point = policy.select_next_trial()
            if is_exhausted := trial not in rows and bool(is_used.all()):
                continue
            if trial not in rows:
                rows[trial], steps[trial] = task.find_nearest_config(point, is_used), 0
                is_used[rows[trial]] = True
                policy.set_trial_length(trial, task.planned_epochs[rows[trial]])
            schedule_evaluation(trial)
            continue
        now, trial = heapq.heappop(running)
        row, step = rows[trial], steps[trial]
        loss, is_last = task.losses[row][step], step == len(task.epochs[row]) - 1
        steps[trial] += 1
        best_loss = loss if loss < best_loss else best_loss
        if policy.process_report(trial, task.epochs[row][step], loss, is_last=is_last) and not is_last:
            schedule_evaluation(trial)
        yield now * worker_count, best_loss
