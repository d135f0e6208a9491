"""Concurrent processing of a table's columns. pyarrow and NumPy release the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from raysweep.data.host_limits import count_usable_cpus

MAX_THREADS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_columns(function: Callable[[Item], Result], columns: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, on a thread pool. Results and exceptions keep the order of `columns`."""
    with ThreadPoolExecutor(min(count_usable_cpus(), MAX_THREADS)) as executor:
        yield from executor.map(function, columns)


class concurrent_cached_property(cached_property[Result]):
    """`cached_property` without the lock that Python 3.11 shares among all instances of a class."""

    def __get__(self, instance: Any, owner: type | None = None) -> Result:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self.attrname, self.func(instance))
