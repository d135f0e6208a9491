"""Hooks through which the trainer calls a model with named inputs or an output object. They add no `state_dict` key."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from raysweep.config.errors import SweepError

_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def add_call_hooks(model: nn.Module, input_names: Sequence[str]) -> None:
    """Make `model` take the values of `input_names`, if there are any, as positional arguments, and return a tensor."""
    if isinstance(model, ScriptModule):  # It doesn't support hooks.
        return
    model.register_forward_hook(_extract_logits)
    if not input_names:
        return
    parameters = inspect.signature(model.forward).parameters
    named_parameters = [name for name, value in parameters.items() if value.kind not in _VARIADIC_KINDS]
    accepts_any_name = any(value.kind is inspect.Parameter.VAR_KEYWORD for value in parameters.values())
    # A transformers model declares all of its inputs, and passes other keywords on to its layers.
    is_transformers_model = hasattr(model, "main_input_name")
    if accepts_any_name and not is_transformers_model:
        named_parameters = list(input_names)
    if accepted_names := set(input_names).intersection(named_parameters):
        hook = partial(_pass_keywords, input_names, accepted_names)
    elif len(named_parameters) != 1:
        raise SweepError(
            f"The dataset's keys, {', '.join(input_names)}, match no parameter of the model's forward: "
            f"{', '.join(named_parameters)}. Rename them."
        )
    elif len(input_names) > 1 or named_parameters == ["batch"]:
        hook = partial(_pass_dict, input_names)
    else:
        return
    model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)


def _pass_keywords(
    input_names: Sequence[str], accepted_names: set[str], model: nn.Module, inputs: tuple[Any, ...], _: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (), {name: value for name, value in zip(input_names, inputs, strict=True) if name in accepted_names}


def _pass_dict(
    input_names: Sequence[str], model: nn.Module, inputs: tuple[Any, ...], _: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (dict(zip(input_names, inputs, strict=True)),), {}


def _extract_logits(model: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor:
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise SweepError(
            f"The model must return a tensor, or an object or a dict with `logits`, not a {type(output).__name__}."
        )
    return logits
