"""Collation of a dataset's items, which are tuples or dicts, into columns of tensors."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from raysweep.config.errors import SweepError

TARGET_KEYS = ("labels", "label", "target", "targets", "y")
"""In order of precedence."""


def list_input_names(item: Any) -> list[str]:
    """Return the keys of an item's numeric inputs, in the order of `collate_items`. Empty for a tuple of values."""
    return [] if (parts := _split_named_item(item)) is None else list(parts[0])


def collate_items(items: Sequence[Any]) -> list[Tensor]:
    """Return one tensor per input, followed by the targets."""
    if named_items := [parts for item in items if (parts := _split_named_item(item))]:
        columns = {name: [inputs[name] for inputs, _ in named_items] for name in named_items[0][0]}
        targets = [target for _, target in named_items]
        return [_stack_values(name, values) for name, values in [*columns.items(), ("target", targets)]]
    tensors = default_collate(list(items)) if isinstance(items[0], tuple | list) else None
    if tensors is None or len(tensors) < 2 or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise SweepError(
            "A dataset's items must be (*inputs, target) or dicts, of tensors, arrays or numbers, "
            f"not {items[0]!r:.80}."
        )
    return list(tensors)


def _split_named_item(item: Any) -> tuple[dict[str, Any], Any] | None:
    """Return the numeric inputs and the target of a dict or a (dict, target) pair, or None for other items."""
    if isinstance(item, Mapping):
        if (target_key := next((key for key in TARGET_KEYS if key in item), None)) is None:
            raise SweepError(
                f"A dict item needs its target under one of the keys {', '.join(TARGET_KEYS)}, but has only "
                f"{', '.join(map(str, item))}."
            )
        inputs, target = {key: value for key, value in item.items() if key != target_key}, item[target_key]
    elif isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Mapping):
        inputs, target = item
    else:
        return None
    numeric_inputs = {key: inputs[key] for key in sorted(inputs) if _is_numeric(inputs[key])}
    if not numeric_inputs or not _is_numeric(target):
        raise SweepError(f"A dict item needs numeric inputs and a numeric target, not {item!r:.80}. Preprocess it.")
    return numeric_inputs, target


def _is_numeric(value: Any) -> bool:
    """Hugging Face datasets keep their raw columns, such as the text, beside the model's inputs."""
    if isinstance(value, list | tuple):
        return bool(value) and _is_numeric(value[0])
    return (
        value.dtype.kind in "iubf" if isinstance(value, np.ndarray | np.generic) else isinstance(value, Tensor | Number)
    )


def _stack_values(name: str, values: list[Any]) -> Tensor:
    """Unlike `default_collate`, this reads a list as an array."""
    tensors = [value if isinstance(value, Tensor) else torch.from_numpy(np.array(value)) for value in values]
    if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
        raise SweepError(
            f"The items' {name!r} must have one shape, but has {min(shapes)} and {max(shapes)}. Pad it to a fixed "
            "length, for example with a tokenizer's padding='max_length'."
        )
    return torch.stack(tensors)
