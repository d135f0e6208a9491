"""Simulation of a search stage on synthetic learning curves, without training."""

import heapq
from dataclasses import dataclass, replace

from raysweep import loguniform, uniform
from raysweep.config.objective import Objective
from raysweep.config.space import parse_space
from raysweep.search.schedule import build_search_schedule, get_search_rungs
from raysweep.search.searchers import Searcher
from raysweep.search.stage import Proposal, Stage, StageScheduler
from raysweep.storage.records import SEARCH_GROUP

MAXIMIZE = Objective(metric="score", mode="max")
MINIMIZE = Objective(metric="score", mode="min")


@dataclass(frozen=True, kw_only=True)
class SyntheticConfig:
    x: float = 0.1
    rate: float = 0.01


SPACE = parse_space(SyntheticConfig(x=uniform(0, 1), rate=loguniform(1e-4, 1)), SyntheticConfig(), None)


def make_schedule(epochs, first="defaults", *, space=SPACE, warmup=0.1):
    schedule = build_search_schedule(get_search_rungs(epochs), space.domains, warmup=warmup)
    return replace(schedule, exempt_origin=first) if first == "carried" else schedule


def make_stage_scheduler(
    records,
    *,
    trials,
    objective=MAXIMIZE,
    searcher="random",
    seed=0,
    can_pause=True,
    space=SPACE,
    epochs=9,
    first="defaults",
    warm_start_configs=(),
    warmup=0.1,
    defaults=None,
    estimate_trial_count=None,
):
    stage = Stage(
        group=SEARCH_GROUP,
        space=space,
        schedule=make_schedule(epochs, first, space=space, warmup=warmup),
        epochs=epochs,
        required=[Proposal(values=space.base, origin=first, seed=seed, epochs=epochs)],
        searcher=Searcher(
            name=searcher, space=space, seed=seed, warm_start_configs=warm_start_configs, defaults=defaults
        ),
        trial_count=trials,
        estimate_trial_count=estimate_trial_count,
    )
    return StageScheduler(stage, records, objective, can_pause=can_pause, on_change=lambda record: None)


def simulate_stage(curve, *, records=None, workers=1, reports=float("inf"), **options):
    """`curve(record, epoch)` returns a score, "diverged" or "failed". The simulation ends after `reports` reports."""
    records = [] if records is None else records
    stage_scheduler, running, now = make_stage_scheduler(records, **options), [], 0
    while reports > 0:
        while len(running) < workers and (record := stage_scheduler.select_next_trial()):
            heapq.heappush(running, (now + 1, record.trial, record))
        if not running:
            stage_scheduler.prune_paused_trials()
            break
        now, _, record = heapq.heappop(running)
        epoch = record.epochs + 1
        score = curve(record, epoch)
        report = {"outcome": score} if isinstance(score, str) else {"metrics": {"score": score}}
        if epoch == record.max_epochs:
            report.setdefault("outcome", "completed")
        if stage_scheduler.process_report(record, report | {"epochs": epoch}, clock=now) == "continue":
            heapq.heappush(running, (now + 1, record.trial, record))
        reports -= 1
    return records
