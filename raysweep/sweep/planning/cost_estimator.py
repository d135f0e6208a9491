"""Trial costs on the current cluster: profiled on workers first, then measured from trial records."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from raysweep.config.experiment import Experiment
from raysweep.config.space import Values, ValuesKey, get_values_key
from raysweep.search.searchers.designs import sample_sobol_points
from raysweep.storage.records import TrialRecord
from raysweep.sweep.planning.durations import DurationModel, measure_cost
from raysweep.tasks.interface import LoadedTask, PreparationCost
from raysweep.training.cost import TrialCost, average_costs
from raysweep.tuning.worker_group import MAX_PROFILING_WORKERS
from raysweep.tuning.workers import WorkerPool

SAMPLE_COUNT = 8
TUNER_STARTUP_SECONDS = 1.0
UNKNOWN_COST = TrialCost(epoch_seconds=0.0)


class CostEstimator:
    """For a task that cannot be profiled, all costs are zero until trials have reported."""

    def __init__(self, experiment: Experiment[Any], task: LoadedTask[Any], pool: WorkerPool) -> None:
        self.experiment, self.task, self.pool = experiment, task, pool
        self.space = experiment.search_space
        self._profiles: dict[ValuesKey, TrialCost] = {}

        # Workers start once per run, so their startup counts as elapsed time and is not a cost of each stage.
        pool.wait_for_workers(MAX_PROFILING_WORKERS)

        defaults, dimensions = experiment.default_values, len(self.space.domains)
        points = sample_sobol_points(dimensions, SAMPLE_COUNT, seed=0) if dimensions else []
        samples = list(filter(self.space.is_allowed, map(self.space.from_unit, points)))
        self.profile_configs([defaults, *samples])
        profiles = [cost for values in samples if (cost := self._profiles.get(self._get_cost_key(values)))]
        self.sample_costs = sorted(profiles or [self.estimate_cost(defaults)], key=lambda cost: cost.epoch_seconds)
        self.mean_cost = average_costs(self.sample_costs)
        self.limit_concurrency([defaults, *samples])

    @property
    def has_profiles(self) -> bool:
        return bool(self._profiles)

    def limit_concurrency(self, configs: Sequence[Values]) -> None:
        """Run only as many concurrent trials as fit in memory at the largest profile among `configs`."""
        profiles = [cost for values in configs if (cost := self._profiles.get(self._get_cost_key(values)))]
        self.pool.require_trial_memory(max((cost.memory_bytes for cost in profiles), default=0))
        self.durations = DurationModel(slot_count=self.pool.slot_count, startup_seconds=TUNER_STARTUP_SECONDS)

    def profile_configs(self, configs: Sequence[Values]) -> None:
        """Time a few steps of each new configuration. If steps are slow, only the first ones are profiled."""
        pending = [
            values for key, values in {self._get_cost_key(c): c for c in configs}.items() if key not in self._profiles
        ]
        if not pending or not self.task.can_profile:
            return
        worker_count = min(self.pool.slot_count, MAX_PROFILING_WORKERS, len(pending))
        shards = [pending[index::worker_count] for index in range(worker_count)]
        items = [[self.space.build_config(values) for values in shard] for shard in shards]
        profile = partial(self.task.profile_configs, self.experiment.objective)
        results = self.pool.map_items(profile, items, self.task.get_cached_arrays(items[0][0]))
        for shard, costs in zip(shards, results, strict=True):
            self._profiles |= {
                self._get_cost_key(values): cost for values, cost in zip(shard, costs, strict=False) if cost
            }

    def estimate_cost(self, values: Values, records: Sequence[TrialRecord] = ()) -> TrialCost:
        """Return the cost of `values` from the most specific source: its completed trials, its profile, any trials."""
        key = self._get_cost_key(values)
        matching = [record for record in records if self._get_cost_key(record.config) == key]
        return (
            measure_cost(record for record in matching if record.status == "completed")
            or self._profiles.get(key)
            or measure_cost(matching)
            or measure_cost(records)
            or UNKNOWN_COST
        )

    def _get_cost_key(self, values: Values) -> ValuesKey:
        """A cost is per epoch, so configurations that differ only in their length share it."""
        return get_values_key(self.space.replace_epochs(values, 1))

    def get_profiled_cost(self, values: Values) -> TrialCost:
        return self._profiles.get(self._get_cost_key(values), self.mean_cost)

    def estimate_preparation(self, values: Values) -> PreparationCost:
        return self.task.estimate_preparation(self.space.build_config(values), self.pool)
