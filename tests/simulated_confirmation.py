"""The real confirmation stage and planner, with a runner that takes scores from a function instead of training."""

from types import SimpleNamespace

from report_runs import DEFAULTS, MAX_EPOCHS, create_run

from raysweep.config.size import SweepSize
from raysweep.config.space import SearchSpace
from raysweep.storage.data_summary import DataSummary
from raysweep.storage.records import SEARCH_GROUP, Evaluation, TrialRecord
from raysweep.storage.writer import RunWriter
from raysweep.sweep.confirmation import Confirmation
from raysweep.sweep.planning.durations import DurationModel
from raysweep.sweep.planning.planner import BudgetPlanner
from raysweep.tasks.interface import LoadedTask, PreparationCost
from raysweep.training.cost import TrialCost


class SimulatedSweep:
    """A configuration is identified by its index. That of the defaults is 0."""

    def __init__(self, directory, get_score, *, sizes, seeds=3, metric="accuracy", slot_count=1, **planner_options):
        """`get_score` maps an index and a seed to a validation score, or to None for a trial that diverges."""
        self.get_score, self.notes, self.rounds = get_score, [], []
        self.writer = RunWriter(
            **vars(create_run(directory, 0, metric=metric, mode="min" if metric == "mse" else "max"))
        )
        self.writer.metadata.data.sizes.update(sizes)
        self.task, self.pool = LoadedTask(), SimpleNamespace(slot_count=slot_count)
        self.task.summary = DataSummary(fingerprint="", sizes={split: size for split, size in sizes.items() if size})
        self.experiment = SimpleNamespace(
            **{"trials": 8, "epochs": MAX_EPOCHS, "refine": None, "seeds": seeds, "prune": True, "has_defaults": True},
            **dict.fromkeys(["default_values", "baseline_values"], make_config(0)),
            objective=self.writer.objective,
            pinned_or_searched_names=frozenset(),
            search_space=SearchSpace(config_class=dict, base=DEFAULTS, domains={}, conditions={}),
        )
        cost = TrialCost(epoch_seconds=10)
        costs = SimpleNamespace(
            task=self.task,
            durations=DurationModel(slot_count=slot_count, startup_seconds=0),
            get_profiled_cost=lambda _: cost,
            estimate_cost=lambda *_: cost,
            estimate_preparation=lambda _: PreparationCost(),
        )
        options = {"budget_seconds": None, "fixed_fields": ()} | planner_options
        self.planner = BudgetPlanner(self.experiment, costs, self.writer.records, clock=self.get_seconds, **options)
        self.planner.size = self.writer.metadata.progress.size = SweepSize.from_experiment(self.experiment)

    def get_seconds(self):
        return 10 * MAX_EPOCHS * len(self.list_confirmation_records())

    def list_confirmation_records(self):
        return [record for record in self.writer.records if record.stage == "confirm"]

    def run_search(self, indices):
        """Replace the run's records with one completed trial for each of `indices`."""
        self.writer.records.clear()
        self.writer.metadata.progress.confirmation = None
        for index in indices:
            self.add_trial(make_config(index), SEARCH_GROUP, seed=0)

    def run_confirmation(self):
        Confirmation(self, self.planner).run()

    def add_trial(self, config, group, seed):
        score = self.get_score(config["index"], seed)
        metrics = {self.writer.objective.metric: score}
        evaluation = Evaluation(epochs=MAX_EPOCHS, examples=None, seconds=1, clock=1, train_loss=None, metrics=metrics)
        record = TrialRecord(
            trial=len(self.writer.records),
            group=group,
            origin="initial" if config["index"] else "defaults",
            config=config,
            display_config=config,
            seed=seed,
            max_epochs=MAX_EPOCHS,
            status="diverged" if score is None else "completed",
            epochs=MAX_EPOCHS,
            history=[] if score is None else [evaluation],
        )
        self.writer.records.append(record)

    def run_stage(self, stage):
        for proposal in stage.required:
            assert not any(map(proposal.matches_record, self.writer.records))
            self.add_trial(proposal.values, stage.group, proposal.seed)
        self.rounds += [len(stage.required)] * bool(stage.required)

    def prepare_configs(self, configs):
        """No data is shared."""

    def add_note(self, note):
        self.notes.append(note)


def make_config(index):
    return {"index": index}
