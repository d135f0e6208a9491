"""The forecast that is printed before a run and by --dry-run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil

from raysweep.config.depth import DepthStep
from raysweep.report.formatting import format_bytes, format_count, format_duration
from raysweep.search.schedule import AshaSchedule
from raysweep.storage.checkpoints import MAX_PAUSED_BYTES, MIN_PAUSED_STATES
from raysweep.sweep.planning.planner import BudgetPlanner
from raysweep.training.cost import STATE_COPIES

MIN_RANGE_RATIO = 1.5
"""The forecast includes a range if the slowest sampled configuration takes this many times as long as the fastest."""


class StageForecast(NamedTuple):
    name: str
    description: str
    seconds: float


class PlannedDepthStep(NamedTuple):
    step: DepthStep
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Forecast:
    stages: list[StageForecast]
    seconds: float | None
    """The duration of the whole run, including start-up. None for a `LoopTask` without a budget."""
    concurrent_trials: int
    memory_bytes: int
    cache_bytes: int
    """The size of the cache entries that are still to be written."""
    run_bytes: int
    caveats: list[str]

    def __str__(self) -> str:
        width = max(len(stage.description) for stage in self.stages)
        rows = [
            f"  {name:<8} {text:<{width}}  {'' if self.seconds is None else format_duration(seconds):>8}".rstrip()
            for name, text, seconds in self.stages
        ]
        resources = format_count(self.concurrent_trials, "concurrent trial")
        if self.run_bytes:
            resources += (
                f", about {format_bytes(self.memory_bytes)} of memory, {format_bytes(self.cache_bytes)} more in the "
                f"cache and up to {format_bytes(self.run_bytes)} of checkpoints"
            )
        duration = "unknown until your loop has reported" if self.seconds is None else format_duration(self.seconds)
        return "\n".join(
            ["Plan:", *rows, f"  {resources}.", " ".join([f"Expected duration: {duration}.", *self.caveats])]
        )


def plan_first_depth_step(planner: BudgetPlanner) -> PlannedDepthStep | None:
    """Return the first depth step that is expected to fit after the search, assuming a mid-range configuration wins."""
    if not planner.can_deepen:
        return None
    size, estimator, space = planner.size, planner.estimator, planner.experiment.search_space
    remaining, center = estimator.estimate_remaining(size), space.from_unit([0.5] * len(space.domains))
    available = planner.remaining_seconds - remaining.total + remaining.confirm
    for step in planner.depth_policy.list_steps(planner.experiment.default_values):
        seconds = estimator.estimate_depth_step_seconds(
            center, size.final_epochs, step, is_prepared=bool(remaining.prepare)
        )
        if (
            seconds + estimator.estimate_finalist_seconds(center | step.depth, step.depth, size.final_epochs, size)
            <= available
        ):
            return PlannedDepthStep(step, seconds)
    return None


def build_forecast(planner: BudgetPlanner, depth_step: PlannedDepthStep | None) -> Forecast:
    size, cost, slot_count = planner.size, planner.costs.mean_cost, planner.costs.durations.slot_count
    stages = _list_stage_forecasts(planner, depth_step)
    total = planner.clock() + sum(stage.seconds for stage in stages) if planner.costs.has_profiles else None
    is_budgeted = planner.budget_seconds is not None and "trials" not in planner.fixed_fields
    if is_budgeted and size.trials < planner.max_trial_count:
        total, caveats = planner.limit_seconds, ["The trial count is adjusted to the budget during the run."]
    else:
        caveats = _list_caveats(planner, total, has_depth_step=depth_step is not None)
    paused_bytes = min(max(MAX_PAUSED_BYTES, MIN_PAUSED_STATES * cost.state_bytes), size.trials * cost.state_bytes)
    confirmation_bytes = (size.finalists + 2) * size.seeds * cost.state_bytes // STATE_COPIES
    return Forecast(
        stages=stages,
        seconds=total,
        concurrent_trials=slot_count,
        memory_bytes=psutil.Process().memory_info().rss + slot_count * cost.memory_bytes,
        cache_bytes=planner.estimator.preparation.disk_bytes * (2 if depth_step else 1),
        run_bytes=max(paused_bytes + slot_count * cost.state_bytes, confirmation_bytes),
        caveats=caveats,
    )


def _list_stage_forecasts(planner: BudgetPlanner, depth_step: PlannedDepthStep | None) -> list[StageForecast]:
    size, estimator = planner.size, planner.estimator
    seconds = estimator.estimate_remaining(size)
    stages = [StageForecast("prepare", "precompute the data that all trials share", seconds.prepare)] * bool(
        seconds.prepare
    )
    lengths = planner.experiment.search_space.list_epochs(size.epochs)
    text = _describe_asha(size.trials, lengths, estimator.get_search_schedule(size))
    if not planner.costs.task.can_profile and not (planner.experiment.is_length_explicit and size.epochs > 1):
        text = format_count(size.trials, "trial")  # A user's loop may report only once.
    stages.append(StageForecast("search", text, seconds.search))
    if size.refine_trials:
        text = _describe_asha(size.refine_trials, [size.refine_epochs], estimator.refine_schedule)
        stages.append(StageForecast("refine", text, seconds.refine))
    if depth_step:
        stages.append(
            StageForecast("deepen", f"the best configuration with {depth_step.step.label}", depth_step.seconds)
        )
    if size.seeds:
        defaults = " and the defaults" * planner.experiment.has_defaults
        seeds = format_count(size.seeds, "seed" if estimator.can_reuse_search_trials(size) else "new seed")
        text = f"the best configuration{defaults}, on {seeds}"
        stages.append(StageForecast("confirm", text, seconds.confirm))
    return [*stages, make_export_forecast(seconds.export)]


def make_export_forecast(seconds: float) -> StageForecast:
    return StageForecast("export", "test scores, the model and the report", seconds)


def _describe_asha(trial_count: int, lengths: Sequence[float], schedule: AshaSchedule) -> str:
    trials, epochs, max_epochs = format_count(trial_count, "trial"), min(lengths), max(lengths)
    sized_trials = f"{trials} of {epochs:g}{f' to {max_epochs:g}' if epochs < max_epochs else ''} epochs"
    if len(schedule.rungs) == 1:
        return f"{sized_trials}, no pruning"
    steps = list(zip(schedule.count_trials(trial_count), schedule.expected_rungs, strict=True))
    if epochs < max_epochs:
        return f"{sized_trials}; rungs: {', '.join(f'{count} to {rung:.0%}' for count, rung in steps)}"
    return f"{trials}; rungs: {', '.join(f'{count} to {rung * epochs:.3g}' for count, rung in steps)} epochs"


def _list_caveats(planner: BudgetPlanner, total_seconds: float | None, *, has_depth_step: bool) -> list[str]:
    caveats, estimator, size = [], planner.estimator, planner.size
    if total_seconds is not None:
        offset = total_seconds - estimator.estimate_remaining(size).total
        lengths, costs = planner.experiment.search_space.list_epochs(size.epochs), planner.costs.sample_costs
        low, high = (
            offset + estimator.estimate_remaining(replace(size, epochs=lengths[i]), costs[i]).total for i in (0, -1)
        )
        if high > MIN_RANGE_RATIO * low:
            caveats.append(
                f"Depending on the configurations, it takes {format_duration(low)} to {format_duration(high)}."
            )
    if has_depth_step:
        limit = format_duration(planner.budget_seconds or planner.limit_seconds)
        caveats.append(f"If more depth improves the score, the run continues for up to {limit} in total.")
    if total_seconds is not None and size.seeds and size.finalists > 1:
        caveats.append("If the best configuration scores lower on new seeds, the runner-up is retrained too.")
    if total_seconds is not None and planner.experiment.patience:
        caveats.append("Early stopping can shorten it.")
    return caveats
