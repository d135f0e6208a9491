"""The narrowed space of a refine stage, and the comparison of its result with the search's."""

from collections.abc import Sequence
from typing import Any

from raysweep.config.experiment import Experiment
from raysweep.config.objective import Objective
from raysweep.config.space import SearchSpace, Values
from raysweep.storage.records import TrialRecord, rank_completed, rank_trials

RUNNER_UP_COUNT = 2


def narrow_space(experiment: Experiment[Any], best: TrialRecord, records: Sequence[TrialRecord]) -> SearchSpace[Any]:
    """Return the space around `best` and the next-best trials of its group that share its categorical values."""
    space = experiment.search_space
    fixed_names = set(space.base) - set(space.narrow_around([best.config]).domains)
    others = [record for record in records if record.group == best.group and record is not best]
    similar_configs = [
        record.config
        for record in rank_trials(others, experiment.objective)[:RUNNER_UP_COUNT]
        if not record.has_error and all(record.config[name] == best.config[name] for name in fixed_names)
    ]
    return space.narrow_around([best.config, *similar_configs])


def describe_refinement(records: Sequence[TrialRecord], search_config: Values, objective: Objective) -> str | None:
    """Compare the best refined trial with `search_config` at equal epochs. Return None unless both completed."""
    ranking = rank_completed(records, objective)
    carried = next((record for record in ranking if record.config == search_config), None)
    refined = next((record for record in ranking if record.config != search_config), None)
    if carried is None or refined is None:
        return None
    before, after = (objective.format_score(record.get_score(objective)) for record in (carried, refined))
    return (
        f"At {carried.max_epochs:g} epochs, validation {objective.metric} is {before} with the search's best "
        f"configuration (trial {carried.trial}) and {after} with the best refined one (trial {refined.trial})."
    )
