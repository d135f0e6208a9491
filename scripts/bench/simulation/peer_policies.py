"""Ray Tune's and Optuna's schedulers and searchers, called directly. Ray is not started.

They receive each trial's best value so far, which is what raysweep's ASHA uses. A diverged trial ends immediately and
reports its best value, or the table's worst if it has none. Otherwise they would continue the trial and observe NaN.
"""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import optuna
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search.hyperopt import HyperOptSearch

from simulation.curves import CurveTask, Point
from simulation.simulator import Policy

REDUCTION_FACTOR = 4
HYPEROPT_STARTUP_TRIALS, OPTUNA_STARTUP_TRIALS = 10, 5


class RayTunePolicy(Policy):
    def __init__(self, task: CurveTask, seed: int, *, hyperopt: bool) -> None:
        self.task, self.generator = task, np.random.default_rng(seed)
        self.space = {
            name: tune.choice(range(count)) if count else tune.uniform(0, 1)
            for name, count in task.choice_counts.items()
        }
        objective = {"metric": "loss", "mode": "min"}
        self.scheduler = ASHAScheduler(
            time_attr="epoch",
            max_t=task.max_epochs,
            grace_period=task.first_epoch,
            reduction_factor=REDUCTION_FACTOR,
            **objective,
        )
        self.searcher = hyperopt and HyperOptSearch(
            HyperOptSearch.convert_search_space(self.space),
            points_to_evaluate=[dict(task.defaults)],
            n_initial_points=HYPEROPT_STARTUP_TRIALS,
            random_state_seed=seed,
            **objective,
        )
        self.losses: list[float] = []

    def select_next_trial(self) -> tuple[int, Point]:
        trial = len(self.losses)
        self.losses.append(self.task.worst_loss)
        self.scheduler.on_trial_add(None, SimpleNamespace(trial_id=str(trial)))
        if self.searcher:
            return trial, self.searcher.suggest(str(trial))
        sampled = {name: domain.sample(random_state=self.generator) for name, domain in self.space.items()}
        return trial, sampled if trial else self.task.defaults

    def process_report(self, trial: int, epoch: float, loss: float, *, is_last: bool) -> bool:
        self.losses[trial] = self.losses[trial] if math.isnan(loss) else loss
        result, handle = {"epoch": epoch, "loss": self.losses[trial]}, SimpleNamespace(trial_id=str(trial))
        should_continue = (
            self.scheduler.on_trial_result(None, handle, result) == TrialScheduler.CONTINUE and not is_last
        )
        if self.searcher and not should_continue:
            self.searcher.on_trial_complete(str(trial), result)
        return bool(should_continue)


class OptunaPolicy(Policy):
    def __init__(self, task: CurveTask, seed: int, *, hyperband: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.task, self.trials, self.losses = task, list[optuna.Trial](), list[float]()
        pruner_options: dict[str, Any] = {"min_resource": 1, "reduction_factor": REDUCTION_FACTOR}
        self.study = optuna.create_study(
            study_name=str(seed),  # Hyperband assigns brackets by a hash of the study name.
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=OPTUNA_STARTUP_TRIALS),
            pruner=optuna.pruners.HyperbandPruner(max_resource=self.get_step(task.max_epochs), **pruner_options)
            if hyperband
            else optuna.pruners.SuccessiveHalvingPruner(**pruner_options),
        )
        self.study.enqueue_trial(dict(task.defaults))

    def get_step(self, epoch: float) -> int:
        return round(epoch / self.task.first_epoch)

    def select_next_trial(self) -> tuple[int, Point]:
        trial = self.study.ask()
        self.trials.append(trial)
        self.losses.append(self.task.worst_loss)
        return trial.number, {
            name: trial.suggest_categorical(name, range(count)) if count else trial.suggest_float(name, 0, 1)
            for name, count in self.task.choice_counts.items()
        }

    def process_report(self, trial: int, epoch: float, loss: float, *, is_last: bool) -> bool:
        handle = self.trials[trial]
        self.losses[trial] = self.losses[trial] if math.isnan(loss) else loss
        handle.report(self.losses[trial], self.get_step(epoch))
        if is_last and not math.isnan(loss):
            self.study.tell(handle, loss)
        elif is_last or handle.should_prune():
            self.study.tell(handle, state=optuna.trial.TrialState.PRUNED)
        else:
            return True
        return False


PeerPolicies = dict[str, Callable[[CurveTask, int], Policy]]
PEER_POLICIES: PeerPolicies = {
    "Ray ASHA + HyperOpt": partial(RayTunePolicy, hyperopt=True),
    "Ray ASHA + random": partial(RayTunePolicy, hyperopt=False),
    "Optuna TPE + Hyperband": partial(OptunaPolicy, hyperband=True),
    "Optuna TPE + halving": partial(OptunaPolicy, hyperband=False),
}
