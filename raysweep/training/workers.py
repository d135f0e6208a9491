"""The interface for running a function on workers, and its in-process implementation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

import torch

from raysweep.data.cache import CachedArray
from raysweep.data.device_cache import CPU

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers(Protocol):
    def map_items(
        self, function: Callable[[Item, torch.device], Result], items: Sequence[Item], arrays: Sequence[CachedArray]
    ) -> Iterable[Result]:
        """Call `function` on each item, on nodes that have `arrays`, and yield the results in order."""


class InProcessWorkers:
    """Runs the function sequentially in the calling process."""

    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device

    def map_items(
        self, function: Callable[[Item, torch.device], Result], items: Sequence[Item], arrays: Sequence[CachedArray]
    ) -> Iterator[Result]:
        return (function(item, self.device) for item in items)
