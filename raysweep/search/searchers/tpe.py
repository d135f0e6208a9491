"""HyperOpt's tree-structured Parzen estimator.

It is called directly because Ray's HyperOptSearch does not accept earlier trials, omits diverged and
failed ones (so TPE proposes their region again), and samples quantized integers outside their range.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import hyperopt
import numpy as np

from raysweep.config.domains import Choice
from raysweep.config.space import SearchSpace, Values

GAMMA = 0.6
"""TPE counts the best GAMMA * sqrt(n) trials as good. HyperOpt's default of 0.25 gives one trial up to n = 16."""


def iter_proposals(
    space: SearchSpace[Any], ranked_configs: Sequence[Values], generator: np.random.Generator
) -> Iterator[Values]:
    categories = {name: d.values for name, d in space.domains.items() if isinstance(d, Choice) and not d.ordered}
    expression = {
        name: hyperopt.hp.randint(name, len(categories[name]))
        if name in categories
        else hyperopt.hp.uniform(name, 0, 1)
        for name in space.domains
    }
    domain = hyperopt.Domain(lambda _: 0, expression)

    def encode_value(name: str, values: Values) -> list[float]:
        if not space.is_active(name, values):
            return []
        return [
            categories[name].index(values[name]) if name in categories else space.domains[name].to_unit(values[name])
        ]

    documents = []
    # TPE gives less weight to all but the latest 25 trials, so the best come last.
    for trial_id, values in enumerate(reversed(ranked_configs)):
        encoded = {name: encode_value(name, values) for name in space.domains}
        trial_ids = {name: [trial_id] * len(value) for name, value in encoded.items()}
        misc = {"tid": trial_id, "cmd": domain.cmd, "idxs": trial_ids, "vals": encoded}
        result = {"status": hyperopt.STATUS_OK, "loss": -trial_id}
        documents.append(
            {"tid": trial_id, "state": hyperopt.JOB_STATE_DONE, "misc": misc, "result": result, "exp_key": None}
        )
    trials = hyperopt.trials_from_docs(documents, validate=False)
    while True:
        seed = int(generator.integers(2**31))
        (document,) = hyperopt.tpe.suggest(
            [len(documents)], domain, trials, seed, n_startup_jobs=0, gamma=GAMMA, verbose=False
        )
        yield space.complete_values(
            {
                name: categories[name][value] if name in categories else space.domains[name].from_unit(float(value))
                for name, (value,) in document["misc"]["vals"].items()
            }
        )
