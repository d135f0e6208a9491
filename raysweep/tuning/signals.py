"""The signals that stop a sweep, and shielding Ray's processes from them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

TERMINATING_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    # Schedulers send these before a time limit.
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
    signal.SIGALRM,
)


@contextmanager
def block_terminating_signals() -> Iterator[None]:
    """Block the signals in this thread. Unlike SIG_IGN, a child's inherited mask outlasts its own handlers."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINATING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
