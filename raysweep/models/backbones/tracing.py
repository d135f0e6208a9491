"""Finding, from forward passes, the sequence of modules with which a method of a model ends."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TensorState = tuple[Tensor, int]
"""A tensor and its version counter, which in-place operations such as a residual `+=` increment."""


class TracedStep(NamedTuple):
    """A module call. Its first argument, the previous step's output, is omitted."""

    path: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass(kw_only=True)
class ModuleCall:
    step: TracedStep
    is_stage: bool
    """Whether the module is or holds a container of modules."""
    input: TensorState | None
    output: TensorState | None = None
    children: list["ModuleCall"] = field(default_factory=list)


@torch.no_grad()
def trace_call(model: nn.Module, method: Callable[[Tensor], Tensor], inputs: Tensor) -> ModuleCall:
    """Return the tree of the module calls that `method`, a method of `model`, makes."""
    paths = {module: path for path, module in model.named_modules() if path}
    stack = [ModuleCall(step=TracedStep("", (), {}), is_stage=True, input=_get_state(inputs))]

    def begin_call(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        call = ModuleCall(
            step=TracedStep(paths[module], arguments[1:], options),
            is_stage=any(isinstance(child, nn.Sequential | nn.ModuleList) for child in module.modules()),
            input=_get_state(arguments[0]) if arguments else None,
        )
        stack[-1].children.append(call)
        stack.append(call)

    def end_call(_module: nn.Module, _arguments: Any, output: Any) -> None:
        stack.pop().output = _get_state(output)

    with ExitStack() as hooks:
        for module in paths:
            hooks.enter_context(module.register_forward_pre_hook(begin_call, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(end_call))
        stack[0].output = _get_state(method(inputs))
    return stack[0]


def list_final_steps(call: ModuleCall) -> list[TracedStep]:
    """Return the longest sequence of steps whose composition gives the output of `call`.

    A stage that is itself such a sequence is expanded into its steps.
    """
    return [
        step
        for child in _list_final_calls(call)
        for step in (list_final_steps(child) if child.is_stage and _is_sequence(child) else [child.step])
    ]


def is_deeply_equal(first: Any, second: Any) -> bool:
    """Compare nested lists, tuples and dictionaries, such as steps, that may contain tensors."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return is_deeply_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(is_deeply_equal, first, second))
    return bool(first == second)


def _get_state(value: Any) -> TensorState | None:
    return (value, value._version) if isinstance(value, Tensor) else None


def _is_same_state(first: TensorState | None, second: TensorState | None) -> bool:
    return first is not None and second is not None and first[0] is second[0] and first[1] == second[1]


def _list_final_calls(call: ModuleCall) -> list[ModuleCall]:
    final_calls: list[ModuleCall] = []
    state = call.output
    for child in reversed(call.children):
        if child.input is None or not _is_same_state(child.output, state):
            break
        final_calls.insert(0, child)
        state = child.input
    return final_calls


def _is_sequence(call: ModuleCall) -> bool:
    final_calls = _list_final_calls(call)
    return 0 < len(final_calls) == len(call.children) and _is_same_state(final_calls[0].input, call.input)
