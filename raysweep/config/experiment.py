"""An experiment: a task, a search space, a baseline configuration and a default sweep size."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, cast, get_args

from raysweep.config.columns import RESERVED_COLUMNS
from raysweep.config.dict_config import (
    DictConfig,
    convert_typed_space,
    get_user_config,
    parse_dict_defaults,
    parse_dict_space,
)
from raysweep.config.domains import Scalar
from raysweep.config.errors import SweepError, make_unknown_name_error
from raysweep.config.objective import MetricFunction, Mode, Objective, get_function_metric_name
from raysweep.config.ray_tune import is_tune_domain
from raysweep.config.settings import (
    check_type,
    get_field_types,
    get_field_values,
    is_scalar_annotation,
    parse_setting,
    require_value,
)
from raysweep.config.space import SearchSpace, Values, get_central_value, is_searched, parse_space
from raysweep.config.task import Task
from raysweep.config.trial_length import DICT_EPOCHS_NAME, EPOCHS_NAME, clip_lengths, find_epochs_field

C = TypeVar("C")
SearcherName = Literal["kriging", "hyperopt", "random", "grid"]


class ImplicitEpochs(int):
    """A trial length that the user did not set. A user's loop may run for any other number of epochs."""


DEFAULT_EPOCHS = ImplicitEpochs(5)


@dataclass(frozen=True, kw_only=True)
class Refine:
    """A second, longer search in a narrowed space."""

    trials: int
    epochs: float

    def __post_init__(self) -> None:
        require_value(self.trials >= 1, "refine trials", self.trials, "1 or more")
        require_value(0 < self.epochs < math.inf, "refine epochs", self.epochs, "above 0")


@dataclass(frozen=True, kw_only=True)
class Experiment(Generic[C]):
    task: Task[C]
    space: C
    """A configuration whose searched fields hold domains. A `LoopTask` also accepts a dict."""
    defaults: C | None = None
    """The baseline that tuning is compared with. If None, searched fields take the class's default values.

    If one of them has none, there is no baseline.
    """
    name: str = "sweep"
    data: str | None = None
    trials: int = 20
    epochs: float = DEFAULT_EPOCHS
    """The length of a search trial, unless `space` has a hyperparameter `epochs`."""
    searcher: SearcherName = "kriging"
    prune: bool = True
    patience: int | None = None
    """A trial completes early after this many epochs without a better score."""
    refine: Refine | None = None
    seeds: int = 3
    metric: str | MetricFunction | None = None
    """The name of the metric to optimize, or a function of targets and outputs. None selects it from the targets."""
    mode: Mode | None = None
    """Whether a metric function is minimized or maximized. None infers it from the score of a perfect prediction."""
    constraint: Callable[[C], bool] | None = None
    """Configurations for which this is false are never proposed."""
    callbacks: Sequence[Any] = ()
    """Ray Tune callbacks."""
    pinned: frozenset[str] = frozenset()
    """Hyperparameters that no stage may change. `with_settings` adds to them."""

    def __post_init__(self) -> None:
        require_value(isinstance(self.task, Task), "task", self.task, "a raysweep task such as TorchTask(...)")
        self._convert_space()
        is_same_class = self.defaults is None or type(self.defaults) is type(self.space)
        require_value(is_same_class, "defaults", self.defaults, f"a {type(self.space).__name__} like the space")
        require_value(self.trials >= 1, "trials", self.trials, "1 or more")
        is_domain = is_searched(self.epochs) or is_tune_domain(self.epochs)
        require_value(not is_domain, "epochs", self.epochs, "a number (to search it, put the range in space)")
        require_value(0 < self.epochs < math.inf, "epochs", self.epochs, "above 0")
        require_value(self.seeds >= 0, "seeds", self.seeds, "0 or more")
        require_value(self.patience is None or self.patience >= 1, "patience", self.patience, "1 or more")
        if self.searcher not in get_args(SearcherName):
            raise make_unknown_name_error("searcher", self.searcher, get_args(SearcherName))
        names = set(self.search_space.get_display_config(self.default_values))
        names -= {EPOCHS_NAME} & self.default_values.keys()
        if reserved := names & {*RESERVED_COLUMNS, *self.task.get_metric_names(), self.objective.metric}:
            raise SweepError(
                f"The hyperparameter name {min(reserved)!r} is reserved for a column of the results. Rename it."
            )

    @cached_property
    def objective(self) -> Objective:
        """It is final only after `LoadedTask.adapt_experiment`."""
        require_value(self.mode in (None, "min", "max"), "mode", self.mode, "'min' or 'max'")
        if callable(self.metric):
            return Objective(metric=get_function_metric_name(self.metric), mode=self.mode or "max")
        require_value(isinstance(self.metric, str | None), "metric", self.metric, "a name or a function")
        objective = self.task.get_objective(self.metric)
        is_consistent = self.mode in (None, objective.mode)
        require_value(is_consistent, "mode", self.mode, f"{objective.mode!r} for the metric {objective.metric!r}")
        return objective

    @property
    def is_length_explicit(self) -> bool:
        return not isinstance(self.epochs, ImplicitEpochs)

    @cached_property
    def has_defaults(self) -> bool:
        """Whether there is a baseline to compare tuning with."""
        return self.defaults is not None or not any(map(is_searched, self._get_class_defaults().values()))

    @cached_property
    def default_values(self) -> Values:
        """The baseline or, without one, a typical configuration for validation and cost estimates."""
        return self.search_space.encode_config(self._default_config)

    @property
    def baseline_values(self) -> Values | None:
        return self.default_values if self.has_defaults else None

    @cached_property
    def search_space(self) -> SearchSpace[C]:
        constraint = self.constraint
        space = parse_space(
            self.space, self._default_config, constraint and (lambda config: constraint(get_user_config(config)))
        )
        return replace(space, epochs_field=find_epochs_field(self.space, self._default_config, self.pinned))

    @cached_property
    def _default_config(self) -> C:
        config = self.defaults
        if config is None:
            values = self._get_class_defaults()
            config = type(self.space)(**{k: get_central_value(v) if is_searched(v) else v for k, v in values.items()})
        declared_epochs = get_field_values(self.space).get(EPOCHS_NAME)
        if declared_epochs is None or getattr(config, EPOCHS_NAME) is not None:
            return config
        epochs = self.epochs if is_searched(declared_epochs) else declared_epochs
        plain_epochs = int(epochs) if isinstance(epochs, ImplicitEpochs) else epochs
        return type(config)(**get_field_values(config) | {EPOCHS_NAME: plain_epochs})

    def _get_class_defaults(self) -> dict[str, Any]:
        """Return the values of `space`, with each domain replaced by its field's default if that has one."""
        values = get_field_values(self.space)
        for field in dataclasses.fields(self.space):  # type: ignore[arg-type]
            has_default = field.default is not dataclasses.MISSING and not is_tune_domain(field.default)
            if is_searched(values.get(field.name)) and has_default:
                values[field.name] = field.default
        return values

    def _convert_space(self) -> None:
        """Replace dicts by dataclasses, and Ray Tune's domains by raysweep's."""
        space: Any = self.space
        if isinstance(space, Mapping) and self.task.accepts_dict_space:
            space = parse_dict_space(space, {*RESERVED_COLUMNS, *self.task.get_metric_names()})
        elif not dataclasses.is_dataclass(space) or isinstance(space, type):
            raise SweepError(f"space must be an instance of a dataclass, or a dict for a LoopTask, not {space!r}.")
        object.__setattr__(self, "space", convert_typed_space(space))
        if isinstance(self.defaults, Mapping) and isinstance(space, DictConfig):
            object.__setattr__(self, "defaults", parse_dict_defaults(self.defaults, space))

    @property
    def pinned_or_searched_names(self) -> frozenset[str]:
        """The pinned and the searched hyperparameters, which the depth policy must not change."""
        return self.pinned.union(self.search_space.domains)

    def with_selected_model(self, name: str | None) -> "Experiment[C]":
        """Return the experiment with the task's `model_field` fixed to `name` in every configuration."""
        change: dict[str, Any] = {str(self.task.model_field): name}
        space, defaults = (config and replace(config, **change) for config in cast(Any, (self.space, self.defaults)))
        return replace(self, space=space, defaults=defaults)

    def with_epochs(self, epochs: float) -> "Experiment[C]":
        """Set the length of a search trial or, if that is searched, its upper limit."""
        experiment, field = self, self.search_space.epochs_field
        require_value(0 < epochs < math.inf, "epochs", epochs, "above 0")
        if field and self.search_space.is_length_searched:
            limit, config_class = field.round_epochs(epochs), type(self.space)
            values, default_values = get_field_values(self.space), get_field_values(self._default_config)
            values[field.name] = clip_lengths(values[field.name], limit)
            default_values[field.name] = min(default_values[field.name], limit)
            defaults = config_class(**default_values) if self.has_defaults else None
            experiment = replace(self, space=config_class(**values), defaults=defaults)
        elif field:
            experiment = self.with_settings({field.name: field.round_epochs(epochs)})
        return replace(experiment, epochs=epochs)

    def with_settings(self, settings: Mapping[str, Scalar]) -> "Experiment[C]":
        """Pin hyperparameters and change task settings. String values are parsed as the field's type."""
        if (field := self.task.model_field) and (
            model := getattr(self.space, field) or getattr(self.defaults, field, None)
        ):
            cleared = self.with_selected_model(None)
            return replace(cleared, task=replace(self.task, **{field: model})).with_settings(settings)
        task_types = {
            name: annotation
            for name, annotation in get_field_types(self.task).items()
            if is_scalar_annotation(annotation)
        }
        config_types = {name: hint for name, hint in get_field_types(self.space).items() if name != field}
        annotations = task_types | config_types
        values: dict[str, Any] = {}
        for given_name, value in settings.items():
            name = DICT_EPOCHS_NAME if given_name == EPOCHS_NAME and DICT_EPOCHS_NAME in annotations else given_name
            if name not in annotations:
                raise make_unknown_name_error("setting", name, annotations)
            values[name] = parse_setting(name, value, annotations[name]) if isinstance(value, str) else value
            check_type(name, values[name], annotations[name])
        pinned_values = {name: value for name, value in values.items() if name in config_types}
        config_class = type(self.space)
        return replace(
            self,
            task=replace(self.task, **{name: value for name, value in values.items() if name not in pinned_values}),
            space=config_class(**get_field_values(self.space) | pinned_values),
            defaults=config_class(**get_field_values(self._default_config) | pinned_values)
            if self.has_defaults
            else None,
            pinned=self.pinned | set(pinned_values),
        )
