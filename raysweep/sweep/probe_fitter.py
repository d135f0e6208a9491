"""Computing a model's features until the budget is spent, and storing its linear probe as a trial."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

from raysweep.config.experiment import Experiment
from raysweep.config.progress import ProgressCallback
from raysweep.config.space import Values
from raysweep.report.formatting import format_duration
from raysweep.report.model_selection import describe_samples
from raysweep.search.halving import FIRST_RUNG_EXAMPLES
from raysweep.storage.checkpoints import get_outputs_name, get_weights_name
from raysweep.storage.model_selection import CrossValidation
from raysweep.storage.records import PROBE_GROUP, Evaluation, TrialRecord, find_probe
from raysweep.storage.writer import RunWriter
from raysweep.sweep.planning.planner import PLANNED_BUDGET_FRACTION
from raysweep.sweep.planning.sampling import SampleCosts
from raysweep.sweep.reporter import Reporter
from raysweep.tasks.model_catalog import ExampleCounts, PretrainedModel
from raysweep.training.device import limit_torch_threads
from raysweep.training.state import attach_temperature, serialize_state
from raysweep.tuning.workers import WorkerPool

EXPORT_SECONDS = 10.0
"""Reserved for writing a whole pretrained model and the report, and for stopping Ray."""
MAX_TIMING_WORKERS = 2
MIN_TIMED_PASS_SECONDS = 10.0
"""A shorter pass is dominated by its start, so it doesn't update the measured speed."""
STEP_FRACTION, LAST_STEP_SECONDS = 0.75, 40.0
"""Each pass spends this fraction of the remaining time and corrects the speed, until this little time remains."""
MIN_EARLY_FIT_SECONDS = 60.0
"""A probe on few examples is reported first if the remaining features take longer than this."""
EARLY_VALIDATION_RATIO = 4


def get_available_seconds(budget_seconds: float | None, writer: RunWriter) -> float:
    """Return the time that remains before the export must start. Without a budget, all examples are used."""
    if budget_seconds is None:
        return math.inf
    return PLANNED_BUDGET_FRACTION * budget_seconds - EXPORT_SECONDS - writer.get_elapsed_seconds()


class TimedModel:
    """A pretrained model with its speed on the pool: that of a timed batch, and then that of its last long pass."""

    def __init__(
        self,
        name: str,
        model: PretrainedModel,
        sizes: ExampleCounts,
        configs: Sequence[Any],
        pool: WorkerPool,
        progress: ProgressCallback,
    ) -> None:
        self.name, self.model, self.sizes = name, model, sizes
        self.configs, self.pool, self.progress = configs, pool, progress
        speed = model.measure_speed(pool, min(pool.slot_count, MAX_TIMING_WORKERS))
        self.latency_seconds, self._example_seconds = speed.latency_seconds, speed.feature_seconds / pool.slot_count

    def get_costs(self) -> SampleCosts:
        cached_counts = self.model.count_cached_examples()
        return SampleCosts(sizes=self.sizes, cached_counts=cached_counts, example_seconds=self._example_seconds)

    def get_uncached_costs(self) -> SampleCosts:
        seconds = self.latency_seconds / self.pool.slot_count
        return SampleCosts(sizes=self.sizes, cached_counts=dict.fromkeys(self.sizes, 0), example_seconds=seconds)

    def compute_features(self, counts: ExampleCounts) -> None:
        start_time = time.time()
        computed_count = self.model.compute_features(counts, self.configs, self.pool, self.progress)
        if computed_count and (seconds := time.time() - start_time) >= MIN_TIMED_PASS_SECONDS:
            self._example_seconds = seconds / computed_count

    def cross_validate(self, train_count: int, metric_name: str) -> CrossValidation:
        self.compute_features({"train": train_count})
        with limit_torch_threads(self.pool.slot_count * self.pool.resources.cpus):
            return self.model.cross_validate(train_count, metric_name)


class ProbeFitter:
    """A run has one probe. Its record is replaced when it is fitted on more examples."""

    def __init__(
        self,
        model: TimedModel,
        experiment: Experiment[Any],
        field_values: Values,
        writer: RunWriter,
        reporter: Reporter,
    ) -> None:
        """`field_values` identifies the model in the probe's configuration."""
        self.model, self.experiment, self.field_values = model, experiment, field_values
        self.writer, self.reporter = writer, reporter
        assert writer.metadata.progress.selection is not None
        self.state = writer.metadata.progress.selection
        self._fit_seconds_per_example = 0.0

    def run(self) -> None:
        state, request = self.state, self.writer.metadata.request
        stored_counts = state.example_counts if self._find_current_probe() else {}
        if stored_counts and (state.probe_request == request or stored_counts == self.model.sizes):
            counts = stored_counts
            self.model.compute_features(counts)  # The cache may have been cleared.
        else:
            self.writer.metadata.progress.notes.clear()
            counts = self._compute_affordable_features(stored_counts)
        probe = self._find_current_probe()
        if not (
            probe
            and counts == state.example_counts
            and self.writer.store.has_entry(get_weights_name(probe.checkpoint_key))
        ):
            self._fit_probe(counts)
        state.probe_request = request
        self.writer.save_metadata()

    def _find_current_probe(self) -> TrialRecord | None:
        probe = find_probe(self.writer.records)
        return probe if probe and self.field_values.items() <= probe.config.items() else None

    def _compute_affordable_features(self, stored_counts: ExampleCounts) -> dict[str, int]:
        """Return the sizes of the samples. They are at least `stored_counts`, even if the cache was cleared."""
        counts, costs = self._plan_counts(1.0, stored_counts), self.model.get_costs()
        seconds = costs.estimate_seconds(counts)
        self.reporter.print_line(
            f"Computing the features of {describe_samples(counts, costs.sizes)}, in about {format_duration(seconds)}."
        )
        if not stored_counts and seconds > MIN_EARLY_FIT_SECONDS:
            train_count = min(counts["train"], max(costs.cached_counts["train"], FIRST_RUNG_EXAMPLES))
            validation_count = min(counts["validation"], math.ceil(train_count / EARLY_VALIDATION_RATIO))
            # An interrupted run scores the baselines of these samples, so none may be empty.
            stored_counts = dict.fromkeys(counts, 1) | {"train": train_count, "validation": validation_count}
            self.model.compute_features(stored_counts)
            self._fit_probe(stored_counts)
        while True:
            is_last = self._get_available_seconds() <= LAST_STEP_SECONDS
            counts = self._plan_counts(1.0 if is_last else STEP_FRACTION, stored_counts)
            self.model.compute_features(counts)
            if is_last or counts in (self.model.sizes, stored_counts):
                return counts
            stored_counts = counts

    def _get_available_seconds(self) -> float:
        return get_available_seconds(self.writer.metadata.experiment.budget_seconds, self.writer)

    def _plan_counts(self, fraction: float, min_counts: ExampleCounts) -> dict[str, int]:
        costs, available = self.model.get_costs(), self._get_available_seconds()
        fit_seconds = self._fit_seconds_per_example * costs.plan_counts(available)["train"]
        counts = costs.plan_counts(fraction * (available - fit_seconds))
        return {split: max(count, min_counts.get(split, 0), 1) for split, count in counts.items()}

    def _fit_probe(self, counts: ExampleCounts) -> None:
        writer, pool, start_time = self.writer, self.model.pool, time.time()
        with limit_torch_threads(pool.slot_count * pool.resources.cpus):
            fitted = self.model.model.fit_probe(counts)
        seconds, previous = time.time() - start_time, find_probe(writer.records)
        # About half of the time of a fit on few examples is independent of their number.
        self._fit_seconds_per_example = seconds / counts["train"] / 2
        defaults, values = self.experiment.default_values, self.field_values | fitted.values
        epochs = float(f"{counts['train'] / self.model.sizes['train']:.3g}")
        used_numbers = {record.trial for record in writer.records if record is not previous}
        evaluation = Evaluation(
            epochs=epochs,
            examples=counts["train"],
            seconds=seconds,
            clock=writer.get_elapsed_seconds(),
            train_loss=None,
            metrics=fitted.metrics,
        )
        record = TrialRecord(
            trial=next(number for number in itertools.count() if number not in used_numbers),
            group=PROBE_GROUP,
            origin="probe",
            config=defaults | values,
            display_config=dict.fromkeys(defaults) | values,
            seed=writer.metadata.seed,
            max_epochs=epochs,
            status="completed",
            epochs=epochs,
            seconds=seconds,
            history=[evaluation],
        )
        # If the run stops during these writes, the previous counts must not be attributed to the new record.
        self.state.probe_request, self.state.example_counts = None, {}
        writer.save_metadata()
        content = serialize_state(attach_temperature(fitted.weights, fitted.temperature))
        writer.store.write_bytes(get_weights_name(record.checkpoint_key), content)
        writer.store.delete_file(get_outputs_name(record.checkpoint_key))
        writer.save_record(record)
        writer.records[:] = sorted([*(r for r in writer.records if r is not previous), record], key=lambda r: r.trial)
        self.state.example_counts = dict(counts)
        writer.save_metadata()
        writer.save_events(record)
        objective = writer.objective
        self.reporter.print_line(
            f"A linear probe on {counts['train']:,} training examples has {objective.metric} "
            f"{objective.format_score(record.get_score(objective))} on {counts['validation']:,} validation examples."
        )
