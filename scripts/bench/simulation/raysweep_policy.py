"""raysweep's stage scheduler, ASHA and searcher, as under a time budget that never ends."""

import dataclasses
import math
import re
from collections.abc import Sequence

from raysweep import Experiment
from raysweep.config.domains import Choice, Domain, Range
from raysweep.config.experiment import SearcherName
from raysweep.config.objective import Objective
from raysweep.config.space import Values, parse_space
from raysweep.search.schedule import WARMUP_FRACTION_NAME, build_search_schedule, get_search_rungs
from raysweep.search.searchers import Searcher
from raysweep.search.stage import Proposal, Stage, StageScheduler
from raysweep.search.warm_start import convert_configs
from raysweep.storage.records import SEARCH_GROUP, TrialRecord, TrialReport
from simulation.curves import CurveTask, Point

OBJECTIVE = Objective(metric="value", mode="min")
TRIAL_COUNT = 10**6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """The parts of the policy that are in use. The defaults are raysweep's."""

    distrusts_searched_schedules: bool = True
    delays_rungs: bool = True
    measures_agreement: bool = True
    samples_near_defaults: bool = True


DEFAULT_VARIANT = "raysweep"
VARIANTS = {
    DEFAULT_VARIANT: Variant(),
    "ignoring a searched length or warm-up": Variant(distrusts_searched_schedules=False),
    "without delaying rungs by the warm-up": Variant(delays_rungs=False),
    "without measuring rank agreement": Variant(measures_agreement=False),
    "without trials near the defaults": Variant(samples_near_defaults=False),
}


def _build_domain(task: CurveTask, name: str) -> Domain:
    """Return a domain of coordinates or, for the warm-up, whose value raysweep reads, the table's own range."""
    if count := task.choice_counts[name]:
        return Choice(tuple(range(count)))
    is_warmup = WARMUP_FRACTION_NAME.fullmatch(name) and name in task.linear_ranges
    return Range(*task.linear_ranges[name]) if is_warmup else Range(0, 1)


class RaysweepPolicy:
    def __init__(
        self,
        task: CurveTask,
        seed: int,
        *,
        searcher: SearcherName = Experiment.searcher,
        earlier_configs: Sequence[Values] = (),
        variant: Variant = VARIANTS[DEFAULT_VARIANT],
    ) -> None:
        """`earlier_configs` are the best configurations of a warm start's earlier run."""
        # The prefix keeps raysweep from interpreting `epochs`, whose value here is a coordinate.
        field_names = ["x_" + re.sub(r"\W", "_", name) for name in task.choice_counts]
        config_type = dataclasses.make_dataclass("Config", [(name, float) for name in field_names])
        self.domains = {name: _build_domain(task, name) for name in task.choice_counts}
        defaults = [
            task.defaults[name] if isinstance(domain, Choice) else domain.from_unit(task.defaults[name])
            for name, domain in self.domains.items()
        ]
        space = parse_space(config_type(*self.domains.values()), config_type(*defaults), None)
        schedule = build_search_schedule(
            get_search_rungs(task.full_epochs), space.domains if variant.distrusts_searched_schedules else {}
        )
        stage = Stage(
            group=SEARCH_GROUP,
            space=space,
            schedule=schedule if variant.delays_rungs else dataclasses.replace(schedule, searched_warmup=None),
            epochs=task.full_epochs,
            required=[Proposal(values=space.base, origin="defaults", seed=seed, epochs=task.full_epochs)],
            searcher=Searcher(
                name=searcher,
                space=space,
                seed=seed,
                warm_start_configs=convert_configs(space, earlier_configs, space.domains, seed),
                defaults=space.base if variant.samples_near_defaults else None,
            ),
            trial_count=TRIAL_COUNT,
            estimate_trial_count=(lambda records, schedule: TRIAL_COUNT) if variant.measures_agreement else None,
        )
        self.settings = (stage.schedule, variant.measures_agreement, variant.samples_near_defaults)
        """Variants with equal settings make the same decisions on this task."""
        self.records = list[TrialRecord]()
        self.scheduler = StageScheduler(stage, self.records, OBJECTIVE, can_pause=True, on_change=lambda record: None)

    def select_next_trial(self) -> tuple[int, Point]:
        record = self.scheduler.select_next_trial()
        assert record is not None, "the search space is exhausted"
        return record.trial, self.get_point(record)

    def get_point(self, record: TrialRecord) -> Point:
        pairs = zip(self.domains.items(), record.config.values(), strict=True)
        return {name: value if isinstance(domain, Choice) else domain.to_unit(value) for (name, domain), value in pairs}

    def set_trial_length(self, trial: int, epochs: float) -> None:
        self.records[trial].max_epochs = epochs

    def process_report(self, trial: int, epoch: float, loss: float, *, is_last: bool) -> bool:
        record = self.records[trial]
        report: TrialReport = {"outcome": "diverged"} if math.isnan(loss) else {"metrics": {"value": loss}}
        if is_last:
            report.setdefault("outcome", "completed" if epoch >= record.max_epochs else "diverged")
        report["epochs"] = epoch
        return self.scheduler.process_report(record, report, clock=0) == "continue"
