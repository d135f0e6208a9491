"""Mixed-precision settings per device."""

import torch

from raysweep.config.task import Precision


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that `device` supports natively, if any. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else None


def get_autocast_dtype(precision: Precision, device: torch.device) -> torch.dtype | None:
    return get_half_dtype(device) if precision == "mixed" else None


def make_autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Return an autocast context for `dtype`. None disables autocast."""
    return torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)
