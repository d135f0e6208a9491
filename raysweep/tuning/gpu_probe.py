"""Find out which of a node's GPUs PyTorch can use. Ray also counts Apple GPUs, and those with an outdated driver."""

import re
import warnings
from dataclasses import dataclass

import torch

from raysweep.config.errors import get_first_line


@dataclass(frozen=True, kw_only=True)
class GpuProbe:
    """The GPUs of one node."""

    names: tuple[str, ...] = ()
    min_memory_bytes: int = 0
    """The memory of the smallest device. Ray may assign any of a node's devices to a worker."""
    error: str | None = None
    """The reason why trials cannot use the node's GPUs."""


def probe_gpus(expected_count: int) -> GpuProbe:
    """Inspect the `expected_count` GPUs that Ray has on this node, without creating a CUDA context."""
    if not torch.backends.cuda.is_built():
        return GpuProbe(error=f"PyTorch {torch.__version__} is built without CUDA")
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
            devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except Exception as error:
        return GpuProbe(error=f"PyTorch cannot initialize CUDA: {get_first_line(error).partition('. ')[0].rstrip('.')}")
    if len(devices) < expected_count:
        return GpuProbe(error=f"PyTorch finds {len(devices)} of {expected_count} GPUs. Check CUDA_VISIBLE_DEVICES")
    devices = devices[:expected_count]
    architectures = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    for device in devices:
        if 10 * device.major + device.minor < min(architectures, default=0):
            return GpuProbe(
                error=f"PyTorch {torch.__version__} has no kernels for the {device.name} (compute capability "
                f"{device.major}.{device.minor}). Install a build that has, or exclude it with CUDA_VISIBLE_DEVICES"
            )
    return GpuProbe(
        names=tuple(device.name for device in devices), min_memory_bytes=min(device.total_memory for device in devices)
    )
