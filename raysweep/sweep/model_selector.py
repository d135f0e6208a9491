"""The select step: choosing a pretrained model, and fitting its linear probe on the examples that the budget allows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from raysweep.config.errors import ComputationError, SweepError
from raysweep.config.experiment import Experiment
from raysweep.config.options import Options
from raysweep.config.space import Values
from raysweep.report.formatting import format_duration
from raysweep.report.model_selection import describe_rung, describe_skipped_model
from raysweep.search.halving import build_rung, iter_rungs, list_rung_sizes, select_winner
from raysweep.storage.model_selection import CrossValidation, ModelEntry, ModelSelection, Rung
from raysweep.storage.records import find_probe
from raysweep.storage.writer import RunWriter, make_mismatch_error
from raysweep.sweep.deadline import BudgetDeadline
from raysweep.sweep.planning.forecast import Forecast, StageForecast, make_export_forecast
from raysweep.sweep.planning.planner import BudgetTooSmallError
from raysweep.sweep.planning.sampling import (
    SampleCosts,
    estimate_comparison_seconds,
    get_min_train_count,
    get_useful_train_count,
)
from raysweep.sweep.probe_fitter import (
    EXPORT_SECONDS,
    MAX_TIMING_WORKERS,
    ProbeFitter,
    TimedModel,
    get_available_seconds,
)
from raysweep.sweep.reporter import Reporter
from raysweep.tasks.interface import LoadedTask
from raysweep.tasks.model_catalog import ModelCatalog, PretrainedModel
from raysweep.tuning.workers import WorkerPool

COMPARISON_SHARE = 0.25
"""The maximum share of the remaining budget for the features of models other than the preferred one."""
MIN_SWEEP_SECONDS = 20.0
"""With less time after the probe, not even a sweep's planning is started."""


class _ModelSkippedError(Exception):
    """A model that was loaded has failed, and the selection continues without it."""


class ModelSelector:
    """For a task without a `ModelCatalog`, `is_required` and `can_replace_sweep` are false."""

    def __init__(
        self,
        experiment: Experiment[Any],
        task: LoadedTask[Any],
        options: Options,
        writer: RunWriter,
        reporter: Reporter,
        deadline: BudgetDeadline,
    ) -> None:
        self.experiment, self.task, self.options = experiment, task, options
        self.writer, self.reporter, self.deadline = writer, reporter, deadline
        self.progress, self.sizes = writer.metadata.progress, task.summary.sizes
        self._catalog = task.build_model_catalog(options.seed)
        self._models: dict[str, PretrainedModel] = {}
        self._timed_models: dict[str, TimedModel] = {}
        self._failures: dict[str, str] = {}
        """The skip reasons of the loaded models that have failed in this invocation."""
        names = self._catalog.names if self._catalog else []
        self.state = self.progress.selection or ModelSelection(models=[ModelEntry(name=name) for name in names])
        if self._catalog and not self._catalog.is_searched:  # A single model is identified by content, so it may move.
            self.state.winner = self.state.winner and names[0]
            self.state.models[0].name = names[0]

    @property
    def catalog(self) -> ModelCatalog:
        assert self._catalog is not None
        return self._catalog

    @property
    def is_required(self) -> bool:
        """Whether the run has a select step regardless of its budget."""
        return self._catalog is not None and (self._catalog.is_searched or self.progress.selection is not None)

    @property
    def can_replace_sweep(self) -> bool:
        """Whether a probe may be the result if no sweep fits. A sweep whose size is an option is refused instead."""
        return self._catalog is not None and (self.is_required or not self.options.explicit_sizes - {"seeds"})

    @property
    def has_changed_model(self) -> bool:
        return self.state.winner != self.catalog.names[0]

    @property
    def allows_sweep(self) -> bool:
        """Trials always use all examples, so that they stay comparable when the budget is raised."""
        if self.options.dry_run or self.progress.selection is None or self._has_trials:
            return True
        return self.state.example_counts == self.sizes and self._get_available_seconds() >= MIN_SWEEP_SECONDS

    def run(self, pool: WorkerPool) -> tuple[Experiment[Any], LoadedTask[Any]]:
        """Do the work that the stored state lacks, and return `get_selected`."""
        state, request = self.state, self.writer.metadata.request
        self.progress.selection = state
        is_comparison_complete = bool(state.rungs) and len(state.rungs[0].scores) == len(state.models)
        is_final = state.winner_request == request or is_comparison_complete or self._has_trials
        while True:
            try:
                winner = state.winner if state.winner and is_final else self._select_winner(pool)
                self._fit_probe(winner, pool)
            except _ModelSkippedError:
                # The next model may now be the preferred one, which changes the rungs. Their features are cached.
                state.winner, state.rungs = None, []
            else:
                return self.prepare_model(winner) if self.allows_sweep else self.get_selected()

    def _fit_probe(self, name: str, pool: WorkerPool) -> None:
        self.deadline.limit_training(self.writer.time_origin)
        field_values: Values = {self.catalog.field_name: name} if self.catalog.is_searched else {}
        model = self._time_model(name, pool)
        # After a lost worker or a full disk, resuming with this model is better than selecting a worse one.
        with self._skip_on_error(name, ComputationError):
            ProbeFitter(model, self.experiment, field_values, self.writer, self.reporter).run()

    @contextmanager
    def _skip_on_error(self, name: str, error_type: type[SweepError]) -> Iterator[None]:
        """Record `error_type` as the failure of the model `name`, unless the run can use no other model."""
        try:
            yield
        except error_type as error:
            if not self.catalog.is_searched or self._has_trials:
                raise
            reason = f"Computing its features failed: {str(error).rstrip('.')}."
            self.state.get_entry(name).skip_reason = self._failures[name] = reason
            raise _ModelSkippedError from error

    def prepare_model(self, name: str) -> tuple[Experiment[Any], LoadedTask[Any]]:
        """Return the experiment and the task that run trials with the model `name`."""
        self._load_model(name).prepare_training(self.reporter.update_progress)
        return self._bind_model(name, self.sizes)

    def prepare_expected_model(self) -> tuple[Experiment[Any], LoadedTask[Any]]:
        """Return what a dry run plans with: the model that was compared or tuned, or else the first usable one."""
        if self.state.winner and (self.state.rungs or self._has_trials):
            return self.prepare_model(self.state.winner)
        return self.experiment, self.task

    def get_selected(self) -> tuple[Experiment[Any], LoadedTask[Any]]:
        """Return the experiment and the task with the model and the examples of the stored probe, if there is one."""
        if (probe := find_probe(self.writer.records)) is None:
            return self.experiment, self.task
        return self._bind_model(
            probe.config.get(self.catalog.field_name, self.catalog.names[0]), self.state.example_counts or self.sizes
        )

    def _bind_model(self, name: str, counts: dict[str, int]) -> tuple[Experiment[Any], LoadedTask[Any]]:
        experiment = self.experiment.with_selected_model(name) if self.catalog.is_searched else self.experiment
        return experiment, self._load_model(name).build_task(counts)

    def extend_forecast(self, sweep: Forecast | None, pool: WorkerPool) -> Forecast:
        """Add the step to a dry run's forecast, without loading the compared models. `sweep` is None if none fits."""
        if sweep and (not self.is_required or self._has_trials):
            return sweep
        first = self._find_first_model(pool)
        others = [entry.name for entry in self.state.models if entry.name != first.name and not entry.skip_reason]
        other_costs = [first.get_uncached_costs()] * (0 if self.state.rungs else len(others))
        while other_costs and not self._fits_comparison_share(other_costs, self._get_available_seconds()):
            other_costs.pop()
        seconds, parts = 0.0, []
        if other_costs:
            seconds, model_count = self._estimate_comparison(other_costs), 1 + len(other_costs)
            parts.append(f"compare {model_count} models on up to {self._list_rung_sizes(model_count)[-1]:,} examples")
        costs = first.get_costs()
        counts = self.sizes if sweep else costs.plan_counts(self._get_available_seconds() - seconds)
        parts.append(f"fit a linear probe on {counts['train']:,} of {self.sizes['train']:,} training examples")
        if sweep:  # Its prepare stage includes the first model's features.
            stages = [StageForecast("select", "; ".join(parts), seconds), *sweep.stages]
            total = min((sweep.seconds or 0) + seconds, self.options.budget_seconds or math.inf)
            return replace(sweep, stages=stages, seconds=total)
        seconds += costs.estimate_seconds(counts)
        return Forecast(
            stages=[StageForecast("select", "; ".join(parts), seconds), make_export_forecast(EXPORT_SECONDS)],
            seconds=self.writer.get_elapsed_seconds() + seconds + EXPORT_SECONDS,
            concurrent_trials=pool.slot_count,
            memory_bytes=0,
            cache_bytes=0,
            run_bytes=0,
            caveats=["The budget allows no tuning."],
        )

    @property
    def _has_trials(self) -> bool:
        return any(not record.is_probe for record in self.writer.records)

    def _get_available_seconds(self) -> float:
        return get_available_seconds(self.options.budget_seconds, self.writer)

    def _select_winner(self, pool: WorkerPool) -> str:
        state = self.state
        for entry in state.models:
            entry.skip_reason = self._failures.get(entry.name)
        first = self._find_first_model(pool)
        state.reference = self.catalog.reference_name
        self.deadline.limit_training(self.writer.time_origin)
        others, winner = self._list_affordable_models(first, pool), first.name
        compared_names = {score.name for rung in state.rungs[:1] for score in rung.scores}
        if state.winner and compared_names >= {first.name, *(model.name for model in others)}:
            winner = state.winner
        elif others:
            winner = self._compare_models([first, *others])
        for entry in state.models:
            if any(score.name == entry.name for rung in state.rungs for score in rung.scores):
                entry.skip_reason = None
            elif entry.name != winner:
                entry.skip_reason = entry.skip_reason or "The budget is too small to compare it."
                self.reporter.print_line(describe_skipped_model(entry))
        state.winner, state.winner_request = winner, self.writer.metadata.request
        if self.catalog.is_searched:
            self.reporter.print_line(f"Selected {self.catalog.field_name}={winner}.")
        self.writer.save_metadata()
        return winner

    def _find_first_model(self, pool: WorkerPool) -> TimedModel:
        """Return the preferred model or, if the budget leaves it too few examples, a faster one."""
        state, train_size, width = self.state, self.sizes["train"], self.task.target_spec.output_width
        preferred_names = [state.winner] if state.rungs and state.winner else self.catalog.names
        preferred = next(filter(None, (self._try_model(name, pool) for name in preferred_names)), None)
        if preferred is None:
            raise SweepError(" ".join(describe_skipped_model(entry) for entry in state.models if entry.skip_reason))
        useful_count, models = get_useful_train_count(train_size, width), [preferred]

        def get_required_seconds(model: TimedModel, train_count: int = useful_count) -> float:
            return model.get_costs().find_min_seconds(train_count)

        for name in self.catalog.list_names_by_size():
            # The order is by size, so after one faster model the rest would only cost the time to load them.
            if get_required_seconds(preferred) <= max(self._get_available_seconds(), 0):
                break
            if name != preferred.name and (model := self._try_model(name, pool)):
                models.append(model)
                if get_required_seconds(model) < get_required_seconds(preferred):
                    break
        first = min(models, key=get_required_seconds)
        if first is not preferred:
            state.get_entry(preferred.name).skip_reason = "It is too slow for the budget."
        min_seconds = get_required_seconds(first, get_min_train_count(train_size, width))
        if min_seconds > self._get_available_seconds() and not self.writer.records:
            required = self.writer.get_elapsed_seconds() + min_seconds + EXPORT_SECONDS
            raise BudgetTooSmallError.from_estimate(self.options.budget_seconds or 0, "a linear probe", required)
        return first

    def _can_afford_comparison(self, first: TimedModel) -> bool:
        """Assume that another model is as slow as `first`, because loading it to find out takes seconds too."""
        available = self._get_available_seconds()
        is_cheap = first.get_costs().estimate_seconds(self.sizes) + MIN_SWEEP_SECONDS <= available
        return is_cheap or self._fits_comparison_share([first.get_uncached_costs()], available)

    def _fits_comparison_share(self, other_costs: Sequence[SampleCosts], available_seconds: float) -> bool:
        return self._estimate_comparison(other_costs) <= COMPARISON_SHARE * available_seconds

    def _estimate_comparison(self, other_costs: Sequence[SampleCosts]) -> float:
        """Return the seconds for the features of the models other than the preferred one."""
        return estimate_comparison_seconds(other_costs, self._list_rung_sizes(1 + len(other_costs)))

    def _list_affordable_models(self, first: TimedModel, pool: WorkerPool) -> list[TimedModel]:
        """Return the leading models, other than `first`, whose comparison fits in its share of the budget."""
        models: list[TimedModel] = []
        if not self._can_afford_comparison(first):
            return models
        available = self._get_available_seconds()
        for entry in self.state.models:
            if entry.name != first.name and not entry.skip_reason and (model := self._try_model(entry.name, pool)):
                if not self._fits_comparison_share([other.get_costs() for other in (*models, model)], available):
                    break
                models.append(model)
        return models

    def _compare_models(self, models: Sequence[TimedModel]) -> str:
        state, sizes = self.state, self._list_rung_sizes(len(models))
        seconds = models[0].get_costs().estimate_seconds({"train": sizes[-1]})
        seconds += self._estimate_comparison([model.get_costs() for model in models[1:]])
        self.reporter.print_line(
            f"Comparing {len(models)} models by linear probes on {', then '.join(f'{size:,}' for size in sizes)} "
            f"training examples, in about {format_duration(seconds)}."
        )
        stored_rungs = {(rung.example_count, *(score.name for score in rung.scores)): rung for rung in state.rungs}

        def cross_validate(name: str, size: int) -> CrossValidation:
            with self._skip_on_error(name, SweepError):
                return self._timed_models[name].cross_validate(size, self.writer.objective.metric)

        def evaluate_rung(names: Sequence[str], size: int) -> Rung:
            if stored := stored_rungs.get((size, *names)):
                return stored
            return build_rung(size, {name: cross_validate(name, size) for name in names})

        state.winner, state.rungs = None, []
        for rung in iter_rungs([model.name for model in models], sizes, evaluate_rung):
            state.rungs.append(rung)
            self.writer.save_metadata()
            self.reporter.print_line(describe_rung(rung, self.writer.objective))
        return select_winner(state.rungs[-1])

    def _list_rung_sizes(self, model_count: int) -> list[int]:
        return list_rung_sizes(model_count, self.sizes["train"], self.task.target_spec.output_width)

    def _try_model(self, name: str, pool: WorkerPool) -> TimedModel | None:
        if name in self._failures:
            return None
        if name not in self._models:
            try:
                model = self.catalog.load_model(name)
            except SweepError as error:
                self.state.get_entry(name).skip_reason = str(error)
                return None
            self._register_model(name, model)
        pool.wait_for_workers(MAX_TIMING_WORKERS)  # A worker that can't start is not a failure of this model.
        with suppress(_ModelSkippedError), self._skip_on_error(name, SweepError):
            return self._time_model(name, pool)
        return None

    def _load_model(self, name: str) -> PretrainedModel:
        if name not in self._models:
            self._register_model(name, self.catalog.load_model(name))
        return self._models[name]

    def _register_model(self, name: str, model: PretrainedModel) -> None:
        stored, entry = self.state.get_entry(name), model.build_entry()
        if stored.digest not in (None, entry.digest):
            raise make_mismatch_error(self.writer.store, [f"the weights of {name} have changed"])
        stored.digest, stored.parameter_count, stored.license = entry.digest, entry.parameter_count, entry.license
        self._models[name] = model

    def _time_model(self, name: str, pool: WorkerPool) -> TimedModel:
        if name not in self._timed_models:
            model = self._load_model(name)
            model_task = model.build_task(self.sizes)
            configs = list(
                map(self.experiment.search_space.build_config, list_prepared_configs(self.experiment, model_task))
            )
            self._timed_models[name] = TimedModel(name, model, self.sizes, configs, pool, self.reporter.update_progress)
            entry = self.state.get_entry(name)
            entry.latency_seconds = entry.latency_seconds or self._timed_models[name].latency_seconds
        return self._timed_models[name]


def list_prepared_configs(experiment: Experiment[Any], task: LoadedTask[Any]) -> list[Values]:
    """Return the configurations whose shared data a sweep is likely to need: each searched depth, and the next one."""
    policy, defaults = task.depth_policy.restrict_to(experiment), experiment.default_values
    steps = policy.list_steps(defaults)[:1]
    return [defaults, *policy.list_depth_configs(experiment.search_space), *(defaults | step.depth for step in steps)]
