"""Importing large libraries without garbage collection."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_keeps_imports_frozen = False


def keep_imports_frozen() -> None:
    """Never collect the objects that exist after a later pause. Only a process that raysweep owns may call this."""
    global _keeps_imports_frozen
    _keeps_imports_frozen = True


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Imports create objects that never become garbage, and the collector would traverse them many times."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if _keeps_imports_frozen:
            gc.freeze()
        elif not gc.get_freeze_count():  # `unfreeze` would also release the objects that the caller has frozen.
            gc.freeze()  # The new objects move to the oldest generation without a traversal.
            gc.unfreeze()
        gc.enable()
