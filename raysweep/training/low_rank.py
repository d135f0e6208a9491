"""AdamW for small batches on a CPU, where a step spends much of its time on memory traffic.

The gradient of a linear layer's weight is `output_gradient.T @ inputs`, whose rank is at most the number of rows. It is
kept as these two factors: its norm comes from their Gram matrices, and the update computes it one tile at a time.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from raysweep.training.eager_optimizer import EagerOptimizer

MAX_ROWS = 16
"""With more rows, the matrix products dominate a step, and dense gradients are as fast."""
MIN_WEIGHT_ELEMENTS = 2**18
"""Smaller gradients stay in the CPU cache anyway."""
TILE_ELEMENTS = 2**20


class GradientFactors(NamedTuple):
    output_gradient: Tensor
    inputs: Tensor

    def compute_norm(self) -> Tensor:
        left, right = (factor @ factor.T for factor in self)
        return (left * right).sum().clamp(min=0).sqrt()


def _can_factor(weight: Tensor) -> bool:
    is_large_matrix = weight.ndim == 2 and weight.numel() >= MIN_WEIGHT_ELEMENTS and weight.is_contiguous()
    has_kernels = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))
    return is_large_matrix and weight.is_cpu and weight.dtype == torch.float32 and has_kernels


class LowRankAdamW(EagerOptimizer, torch.optim.AdamW):
    """Has the results, up to rounding, and the `state_dict` of the fused AdamW."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, lr=lr, fused=True)
        self.factors: dict[Tensor, list[GradientFactors]] = {}
        """The factors from each use of a weight in the last backward pass."""
        self._weights = {weight for group in self.param_groups for weight in group["params"] if _can_factor(weight)}

    def factor_gradients(self) -> AbstractContextManager[object]:
        """Return a context for a forward pass, in which large linear layers with few rows get no `grad`.

        They use float32 even under autocast, whose cast of the weights would read them once more than the product does.
        """
        return _LinearOverride(self._apply_linear) if self._weights else nullcontext()

    def _apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self._weights or input.numel() > MAX_ROWS * weight.shape[1]:
            return functional.linear(input, weight, bias)
        rows = input.reshape(-1, weight.shape[1]).float()
        with torch.autocast("cpu", enabled=False):
            outputs: Tensor = _FactoredProduct.apply(rows, weight, self.factors)
        return (outputs if bias is None else outputs + bias).view(*input.shape[:-1], -1)

    def compute_factored_norms(self) -> list[Tensor]:
        """Return the norm of each gradient that is not in a `grad` attribute."""
        self._expand_shared_gradients()
        return [factors.compute_norm() for (factors,) in self.factors.values()]

    def _expand_shared_gradients(self) -> None:
        """Move the gradient of each weight that was used more than once to its `grad`."""
        for weight, uses in list(self.factors.items()):
            if len(uses) > 1 or weight.grad is not None:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                for factors in self.factors.pop(weight):
                    weight.grad.addmm_(factors.output_gradient.T, factors.inputs)

    def step(self) -> None:  # type: ignore[override]
        """Update the weights and discard the factors. Like the fused AdamW, divide the gradients by `grad_scale`."""
        self._expand_shared_gradients()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    for factors in self.factors.pop(weight, ()):
                        self._update_weight(weight, factors, group)
        super().step()  # It is last because a factor may be a view of a parameter, such as a pooling head's query.

    def _update_weight(self, weight: Tensor, factors: GradientFactors, group: Mapping[str, Any]) -> None:
        if not (state := self.state[weight]):
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        (beta1, beta2), left = group["betas"], (factors.output_gradient / getattr(self, "grad_scale", 1.0)).T
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        tile_count = math.ceil(weight.numel() / TILE_ELEMENTS)
        tiles = (tensor.chunk(tile_count) for tensor in (weight, state["exp_avg"], state["exp_avg_sq"], left))
        for tile, mean, square, left_tile in zip(*tiles, strict=True):
            gradient = left_tile @ factors.inputs
            torch._fused_adamw_(
                [tile], [gradient], [mean], [square], [], [state["step"]], beta1=beta1, beta2=beta2, **options
            )


class _LinearOverride(TorchFunctionMode):
    def __init__(self, apply_linear: Callable[..., Tensor]) -> None:
        self.apply_linear = apply_linear

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return (self.apply_linear if function is functional.linear else function)(*args, **(kwargs or {}))


class _FactoredProduct(torch.autograd.Function):
    """Computes `inputs @ weight.T`. The backward pass appends to `factors[weight]`."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, factors: dict[Tensor, list[GradientFactors]]) -> Tensor:
        context.save_for_backward(inputs)
        context.weight, context.factors = weight, factors
        # oneDNN repacks its second operand, so the operands are swapped.
        transposed: Tensor = torch.ops.mkldnn._linear_pointwise(weight, inputs, None, "none", [], "")
        return transposed.T.contiguous()

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, None, None]:
        (inputs,) = context.saved_tensors
        output_gradient = output_gradient.contiguous()
        context.factors.setdefault(context.weight, []).append(GradientFactors(output_gradient, inputs.detach()))
        return output_gradient @ context.weight if context.needs_input_grad[0] else None, None, None
