"""Syne Tune's ASHA with conformal quantile regression, at its defaults. It is scored like the other peers."""

import logging
import math
from types import SimpleNamespace

from syne_tune.config_space import choice, uniform
from syne_tune.optimizer.baselines import ASHACQR
from syne_tune.optimizer.scheduler import SchedulerDecision

from simulation.curves import CurveTask, Point
from simulation.simulator import Policy


class SyneTunePolicy(Policy):
    def __init__(self, task: CurveTask, seed: int) -> None:
        self.task, self.trials, self.losses = task, list[SimpleNamespace](), list[float]()
        logging.getLogger("syne_tune").setLevel(logging.ERROR)
        self.scheduler = ASHACQR(
            {name: choice([*range(count)]) if count else uniform(0, 1) for name, count in task.choice_counts.items()},
            metric="loss",
            time_attr="epoch",
            max_t=task.max_epochs,
            grace_period=task.first_epoch,
            random_seed=seed,
            points_to_evaluate=[dict(task.defaults)],
        )

    def select_next_trial(self) -> tuple[int, Point]:
        trial = SimpleNamespace(trial_id=len(self.trials), config=self.scheduler.suggest().config)
        self.trials.append(trial)
        self.losses.append(self.task.worst_loss)
        self.scheduler.on_trial_add(trial)
        return trial.trial_id, trial.config

    def process_report(self, trial: int, epoch: float, loss: float, *, is_last: bool) -> bool:
        self.losses[trial] = self.losses[trial] if math.isnan(loss) else loss
        decision = self.scheduler.on_trial_result(self.trials[trial], {"epoch": epoch, "loss": self.losses[trial]})
        return bool(decision == SchedulerDecision.CONTINUE and not is_last)
