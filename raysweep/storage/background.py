"""A thread that updates a run's files for the duration of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def run_in_background(run_loop: Callable[[threading.Event], None], name: str) -> Iterator[None]:
    """Call `run_loop` in a thread. When the block ends, set the event that it receives, and wait for it to return."""
    stop = threading.Event()
    thread = threading.Thread(target=run_loop, args=(stop,), name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
