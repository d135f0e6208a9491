"""Copy cached arrays from the driver's node to other nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysweep.config.errors import SweepError
from raysweep.config.progress import ignore_progress
from raysweep.data.cache import CachedArray, fill_arrays, get_cache_directory

TRANSFER_CHUNK_BYTES = 32 * 2**20


@dataclass(frozen=True, kw_only=True)
class NodeCache:
    """The driver's cache is the source. A node that lacks an array copies it once, on first use."""

    driver_node_id: str
    driver_cache_directory: Path
    """Explicit, because workers on the driver's node have the cluster's environment, not the driver's."""

    @staticmethod
    def from_driver() -> "NodeCache":
        node_id = ray.get_runtime_context().get_node_id()
        return NodeCache(driver_node_id=node_id, driver_cache_directory=get_cache_directory())

    def fetch_arrays(self, arrays: Sequence[CachedArray]) -> None:
        for array in arrays:
            if not array.is_ready:
                fill_arrays(
                    [array],
                    partial(self._fetch_chunks, array),
                    chunk_rows=max(TRANSFER_CHUNK_BYTES // array.row_bytes, 1),
                    label="Copying data",
                    progress=ignore_progress,
                )

    def _fetch_chunks(self, array: CachedArray, chunks: list[slice]) -> Iterator[list[np.ndarray]]:
        path = self.driver_cache_directory / array.path.relative_to(get_cache_directory())
        strategy = NodeAffinitySchedulingStrategy(self.driver_node_id, soft=False)
        read_rows = ray.remote(num_cpus=0, scheduling_strategy=strategy)(_read_rows)
        for chunk in chunks:
            try:
                yield [ray.get(read_rows.remote(path, array, chunk))]
            except (FileNotFoundError, ValueError) as error:
                raise make_missing_array_error(path) from error
            except PermissionError as error:
                raise SweepError(
                    f"Ray workers cannot read {path}. Set RAYSWEEP_CACHE to a directory that the cluster's user can "
                    "read."
                ) from error


def make_missing_array_error(path: Path) -> SweepError:
    return SweepError(f"{path} is missing from the cache. Rerun the command to resume.")


def _read_rows(path: Path, array: CachedArray, rows: slice) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype=array.dtype, mode="r", shape=array.shape)[rows])
