"""Asynchronous copies to the device, and a per-process cache of one data array in GPU memory."""

import numpy as np
import torch
from torch import Tensor

from raysweep.data.cache import CachedArray

CPU = torch.device("cpu")
DEVICE_CACHE_FRACTION = 0.25
"""The maximum fraction of a trial's GPU memory limit that a cached array may use."""

_device_arrays: dict[tuple[CachedArray, torch.device], Tensor] = {}
_evicted_arrays: set[CachedArray] = set()


def get_memory_limit_bytes(device: torch.device) -> float:
    """Return the GPU memory that PyTorch's allocator may use in this process."""
    return torch.cuda.get_per_process_memory_fraction() * torch.cuda.get_device_properties(device).total_memory


def copy_to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy without synchronizing. A blocking copy to a GPU would wait for all queued kernels."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def gather_rows(source: Tensor, rows: Tensor | np.ndarray) -> Tensor:
    return source.index_select(0, copy_to_device(rows, source.device))


def get_device_array(array: CachedArray, device: torch.device) -> Tensor:
    """Return `array` in GPU memory, cached for later trials, if it fits. Otherwise return it memory-mapped."""
    if (array, device) in _device_arrays:
        return _device_arrays[array, device]
    mapped = torch.from_numpy(array.open_memmap())
    if device == CPU or array in _evicted_arrays:
        return mapped
    if mapped.nbytes > DEVICE_CACHE_FRACTION * get_memory_limit_bytes(device):
        return mapped
    clear_device_cache()
    return _device_arrays.setdefault((array, device), mapped.to(device))


def load_rows(array: CachedArray, rows: np.ndarray, device: torch.device) -> Tensor:
    """Return `array[rows]` on `device`."""
    return copy_to_device(gather_rows(get_device_array(array, device), rows), device)


def get_device_cache_bytes() -> int:
    return sum(tensor.nbytes for tensor in _device_arrays.values())


def clear_device_cache() -> None:
    _device_arrays.clear()


def evict_device_cache() -> bool:
    """Evict cached arrays from GPU memory and disable re-caching them. Return whether any array was cached."""
    _evicted_arrays.update(array for array, _ in _device_arrays)
    was_cached = bool(_device_arrays)
    clear_device_cache()
    return was_cached


def reset_evicted_arrays() -> None:
    """Allow the arrays that `evict_device_cache` evicted to be cached again."""
    _evicted_arrays.clear()
