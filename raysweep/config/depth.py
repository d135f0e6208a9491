"""The policy by which a task increases the trainable depth of its model after the search."""

from dataclasses import dataclass, replace
from typing import Any

from raysweep.config.domains import Domain, Range, Scalar
from raysweep.config.experiment import Experiment
from raysweep.config.space import SearchSpace, Values


@dataclass(frozen=True, kw_only=True)
class DepthStep:
    """An increase of a configuration's trainable depth."""

    depth: Values
    """The new values of the policy's `fields`."""
    variants: list[Values]
    """Overrides of other hyperparameters. Each gives one trial at the new depth."""

    @property
    def label(self) -> str:
        """Display text."""
        return ", ".join(f"{name}={value}" for name, value in self.depth.items())

    def list_configs(self, values: Values, space: SearchSpace[Any]) -> list[Values]:
        """Return `values` at the new depth, once per variant that overrides only searched hyperparameters."""
        return [values | self.depth | variant for variant in self.variants if variant.keys() <= space.domains.keys()]


@dataclass(frozen=True, kw_only=True)
class DepthPolicy:
    """The base class proposes no steps."""

    fields: tuple[str, ...] = ()
    """The hyperparameters that set the trainable depth."""

    def list_steps(self, values: Values) -> list[DepthStep]:
        """Return the possible next steps from `values`, in order of preference."""
        return []

    def get_depth(self, values: Values) -> Values:
        return {name: values[name] for name in self.fields}

    def list_depth_configs(self, space: SearchSpace[Any]) -> list[Values]:
        """Return the space's base configuration, and a copy of it at each value of a searched depth."""
        searched = [name for name in self.fields if name in space.domains]
        copies = [space.base | {name: value} for name in searched for value in _list_values(space.domains[name])]
        return [space.base, *copies]

    def restrict_to(self, experiment: Experiment[Any]) -> "DepthPolicy":
        """Return a policy without steps if `experiment` pins or searches the depth, or starts at the maximum."""
        is_enabled = experiment.pinned_or_searched_names.isdisjoint(self.fields) and self.list_steps(
            experiment.default_values
        )
        return self if is_enabled else DepthPolicy(fields=self.fields)


def _list_values(domain: Domain) -> list[Scalar]:
    """Return every value of a discrete `domain`. The grid of a logarithmic range has only some of them."""
    return (replace(domain, log=False) if isinstance(domain, Range) else domain).get_grid_values()
