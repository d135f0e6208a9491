"""Token dropping: training on a random subset of the patch tokens."""

import torch
from torch import Tensor

from raysweep.data.device_cache import gather_rows

MIN_DEFAULT_PATCH_COUNT = 49


def sample_token_indices(
    batch_size: int, token_count: int, *, keep_tokens: float | None, prefix_token_count: int
) -> Tensor | None:
    """Return the indices of the prefix tokens and of random patch tokens, or None if no token would be dropped.

    `keep_tokens` is the fraction of patch tokens to keep. None keeps a quarter, but at least `MIN_DEFAULT_PATCH_COUNT`.
    """
    patch_count = token_count - prefix_token_count
    if keep_tokens is None:
        kept_count = max(patch_count // 4, MIN_DEFAULT_PATCH_COUNT)
    else:
        kept_count = max(round(keep_tokens * patch_count), 1)
    if kept_count >= patch_count:
        return None
    patch_indices = torch.rand(batch_size, patch_count).topk(kept_count, sorted=False).indices + prefix_token_count
    return torch.cat([torch.arange(prefix_token_count).expand(batch_size, -1), patch_indices], dim=1)


def gather_tokens(tokens: Tensor, rows: Tensor, *, keep_tokens: float | None, prefix_token_count: int) -> Tensor:
    """Return `tokens[rows]` after token dropping. Dropped tokens are never read from memory."""
    token_count = tokens.shape[1]
    indices = sample_token_indices(
        len(rows), token_count, keep_tokens=keep_tokens, prefix_token_count=prefix_token_count
    )
    if indices is None:
        return gather_rows(tokens, rows)
    flat_indices = rows[:, None] * token_count + indices
    return gather_rows(tokens.flatten(0, 1), flat_indices.flatten()).unflatten(0, indices.shape)
