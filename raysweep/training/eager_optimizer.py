"""torch's optimizers without their wrappers for `torch.compile`.

The wrappers import `torch._dynamo`, which takes as long as importing torch. Nothing compiles raysweep's training step.
"""

from collections.abc import Callable
from functools import cache
from inspect import unwrap

import torch
from torch.optim import Optimizer


class EagerOptimizer(Optimizer):
    """A mixin that must precede the optimizer's class."""

    add_param_group = unwrap(Optimizer.add_param_group)
    zero_grad = unwrap(Optimizer.zero_grad)
    state_dict = unwrap(Optimizer.state_dict)
    load_state_dict = unwrap(Optimizer.load_state_dict)

    def step(self) -> None:  # type: ignore[override]
        with torch.no_grad():
            unwrap(super().step)(self)


@cache
def make_eager_class(optimizer_class: type[Optimizer]) -> Callable[..., Optimizer]:
    return type(optimizer_class.__name__, (EagerOptimizer, optimizer_class), {})
