"""Signals and deadlines, without Ray. test_resume.py applies them to real sweeps."""

import atexit
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from raysweep import SweepError
from raysweep.cli.streams import tolerate_closed_streams
from raysweep.sweep import shutdown as shutdown_module
from raysweep.sweep.deadline import BudgetDeadline, get_training_limit
from raysweep.sweep.shutdown import ShutdownController

SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM")]


@pytest.fixture(autouse=True)
def default_handlers(monkeypatch):
    monkeypatch.setattr(atexit, "register", lambda function: function)
    previous_handlers = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    yield
    for number, handler in previous_handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_interrupts_and_a_second_one_does_not_interrupt_saving(number, monkeypatch):
    monkeypatch.setattr(shutdown_module, "REPEAT_SECONDS", 0)
    steps = []
    with pytest.raises(KeyboardInterrupt), ShutdownController() as shutdown:
        with suppress(KeyboardInterrupt), shutdown.allow_interrupts():
            signal.raise_signal(number)
            steps.append("trained")
        signal.raise_signal(number)
        steps.append("saved")
    assert (steps, shutdown.received_signal, signal.getsignal(number)) == (["saved"], number, signal.SIG_DFL)


def test_a_signal_between_interruptible_blocks_prevents_the_next_one():
    steps = []
    with pytest.raises(KeyboardInterrupt), ShutdownController() as shutdown:
        signal.raise_signal(signal.SIGTERM)
        steps.append("opened")
        with shutdown.allow_interrupts():
            steps.append("trained")
    assert steps == ["opened"]


def test_an_ignored_signal_and_a_callers_own_handler_are_kept():
    received = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    with ShutdownController() as shutdown:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGUSR1)
        assert (shutdown.received_signal, received) == (None, [signal.SIGUSR1])


def test_a_discarded_interrupt_is_repeated_and_a_converted_one_is_restored(monkeypatch):
    monkeypatch.setattr(shutdown_module, "REPEAT_SECONDS", 0.3)
    with pytest.raises(KeyboardInterrupt) as raised, ShutdownController() as shutdown, shutdown.allow_interrupts():
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        try:
            time.sleep(60)
        except KeyboardInterrupt:
            raise ImportError from None
    assert isinstance(raised.value.__cause__, ImportError)


def test_a_forked_child_terminates_on_sigterm():
    with ShutdownController():
        if (pid := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM


@pytest.mark.parametrize("is_main_thread", [True, False])
def test_the_deadline_interrupts_loading(is_main_thread):
    def load_slowly():
        with ShutdownController() as shutdown:
            deadline = BudgetDeadline(shutdown, 3600)
            with deadline.limit_loading(time.time()), shutdown.allow_interrupts():
                shutdown.deadline -= 3600
                for _ in range(600):
                    threading.Event().wait(0.1)

    with pytest.raises(SweepError, match="60 min ran out while the data was loading"), ThreadPoolExecutor() as executor:
        load_slowly() if is_main_thread else executor.submit(load_slowly).result()


def test_training_stops_early_enough_to_save():
    assert [get_training_limit(budget) for budget in (90, 1200, 36000)] == [87, 1188, 35970]


@pytest.mark.parametrize("open_descriptors", [os.pipe, os.openpty])
def test_printing_succeeds_after_the_reader_has_closed(open_descriptors, monkeypatch):
    reader, writer = open_descriptors()
    with os.fdopen(writer, "w") as stream:
        os.close(reader)
        monkeypatch.setattr(sys, "stdout", stream)
        with tolerate_closed_streams():
            print("Interrupted.", flush=True)
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))  # noqa: PTH116
