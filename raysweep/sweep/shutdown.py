"""The one path by which a signal or a deadline stops a sweep: KeyboardInterrupt, raised only where it is safe."""

import atexit
import ctypes
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from raysweep.tuning.signals import TERMINATING_SIGNALS

POLL_SECONDS = 0.2
REPEAT_SECONDS = 5.0
"""The interval between interrupts. A destructor or a library can discard one, and cleanup code can block."""
WAKEUP_SIGNAL = signal.SIGURG
"""Interrupts the main thread's system calls. Its default action is to ignore it, so a late one is harmless."""


class ShutdownController:
    """Handles the terminating signals during its `with` block, and raises KeyboardInterrupt at its end after one."""

    def __init__(self) -> None:
        self.received_signal: signal.Signals | None = None
        self.deadline = math.inf
        """The Unix time from which interruptible code is interrupted."""
        self._is_interruptible = False
        self._next_interrupt_time = 0.0
        self._pid, self._thread = os.getpid(), threading.current_thread()
        self._closed = threading.Event()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._thread is threading.main_thread():
            self._install_handler(WAKEUP_SIGNAL, self._raise_due_interrupt)
            for number in filter(_should_handle_signal, TERMINATING_SIGNALS):
                self._install_handler(number, self._handle_signal)
        monitor_thread = threading.Thread(target=self._deliver_interrupts, daemon=True)
        monitor_thread.start()
        self._stack.callback(monitor_thread.join)
        self._stack.callback(self._closed.set)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *exception_info: object) -> None:
        self._stack.close()
        if self.received_signal is not None:
            atexit.register(_ignore_terminating_signals)  # Unloading torch is slow, and the exit code must not change.
            if exception_type is None:
                raise KeyboardInterrupt

    @property
    def is_past_deadline(self) -> bool:
        return time.time() >= self.deadline

    @property
    def is_requested(self) -> bool:
        return self.received_signal is not None or self.is_past_deadline

    @contextmanager
    def allow_interrupts(self) -> Iterator[None]:
        """Raise KeyboardInterrupt inside the block after a signal or the deadline. Other code runs to completion."""
        if self.is_requested:
            raise KeyboardInterrupt
        try:
            self._is_interruptible = True
            yield
        except Exception as error:
            # An interrupted import or native call raises its own error, and the signal may have killed a worker.
            if self.received_signal is not None or self._next_interrupt_time:
                raise KeyboardInterrupt from error
            raise
        finally:
            self._is_interruptible = False

    def _install_handler(self, number: signal.Signals, handler: Callable[[int, object], None]) -> None:
        self._stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)

    def _handle_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # A forked child, such as a DataLoader worker, inherits the handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.received_signal = self.received_signal or signal.Signals(number)
        self._raise_due_interrupt(number, frame)

    def _is_interrupt_due(self) -> bool:
        return self._is_interruptible and self.is_requested and time.monotonic() >= self._next_interrupt_time

    def _raise_due_interrupt(self, number: int, frame: object) -> None:
        if self._is_interrupt_due():
            self._next_interrupt_time = time.monotonic() + REPEAT_SECONDS
            raise KeyboardInterrupt

    def _deliver_interrupts(self) -> None:
        thread_id = self._thread.ident
        assert thread_id is not None
        while not self._closed.wait(POLL_SECONDS):
            if not self._is_interrupt_due():
                continue
            if self._thread is threading.main_thread():
                signal.pthread_kill(thread_id, WAKEUP_SIGNAL)
            else:  # Python runs signal handlers only in the main thread.
                self._next_interrupt_time = time.monotonic() + REPEAT_SECONDS
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread_id), ctypes.py_object(KeyboardInterrupt)
                )


def _should_handle_signal(number: signal.Signals) -> bool:
    """An ignored signal stays ignored, and a caller's own handler is replaced only for SIGINT and SIGTERM."""
    handler = signal.getsignal(number)
    return handler is signal.SIG_DFL or (handler is not signal.SIG_IGN and number in (signal.SIGINT, signal.SIGTERM))


def _ignore_terminating_signals() -> None:
    for number in TERMINATING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
