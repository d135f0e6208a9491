"""The callback through which long operations report progress."""

from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]
"""Called with the operation's label, the completed item count and the total item count."""


def ignore_progress(label: str, completed: int, total: int) -> None:
    """The `ProgressCallback` for callers that display no progress."""
