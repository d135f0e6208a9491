"""Device selection and resource limits for a worker process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raysweep.data.device_cache import CPU
from raysweep.training.resources import TrialResources

CUDA_CONTEXT_BYTES = 768 * 2**20
"""The GPU memory that each process uses outside PyTorch's allocator, which the allocator's limit does not cover."""


def configure_device(resources: TrialResources) -> torch.device:
    """Limit this process's threads and GPU memory to `resources`, and return the device to use."""
    torch.set_num_threads(resources.cpus)
    if not resources.gpus or not torch.cuda.is_available():
        return CPU
    # Ray does not enforce GPU fractions, so without a limit one trial could allocate the memory of the others.
    context_fraction = CUDA_CONTEXT_BYTES / torch.cuda.mem_get_info()[1] if resources.gpus < 1 else 0
    torch.cuda.set_per_process_memory_fraction(max(float(resources.gpus) - context_fraction, 0.0))
    return torch.device("cuda")


@contextmanager
def limit_torch_threads(max_thread_count: int) -> Iterator[None]:
    """torch's default is one thread per physical core, whatever the cgroup's CPU quota."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(min(thread_count, max_thread_count))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def preload_torch_modules() -> None:
    """Trigger the imports that torch defers until the first optimizer, to exclude them from trial timings."""
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).zero_grad()
