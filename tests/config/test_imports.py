import gc
import weakref

import pytest

from raysweep.config.imports import pause_garbage_collection


class Cycle:
    def __init__(self):
        self.reference = self


def test_garbage_is_collected_after_a_failed_import():
    with pytest.raises(ImportError), pause_garbage_collection():
        assert not gc.isenabled()
        reference = weakref.ref(Cycle())
        raise ImportError
    assert gc.isenabled()
    gc.collect()
    assert reference() is None


def test_a_disabled_collector_stays_disabled():
    with pause_garbage_collection():
        with pause_garbage_collection():
            pass
        assert not gc.isenabled()


def test_objects_that_the_caller_has_frozen_stay_frozen():
    cycle = Cycle()
    reference = weakref.ref(cycle)
    gc.freeze()
    try:
        del cycle
        with pause_garbage_collection():
            pass
        gc.collect()
        assert reference() is not None
    finally:
        gc.unfreeze()
