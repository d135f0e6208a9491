"""Imported at startup by each worker of the private Ray instance. No other module may import it."""

import signal
import sys

from raysweep.tuning.compat import set_parent_death_signal
from raysweep.tuning.signals import TERMINATING_SIGNALS

# A worker inherits the raylet's signal mask and passes it on, so a trial could not terminate its own subprocesses.
signal.pthread_sigmask(signal.SIG_UNBLOCK, set(TERMINATING_SIGNALS) - {signal.SIGINT})

# A worker stops monitoring its raylet once it is asked to exit, and would hang if Ray were killed at that moment.
if sys.platform == "linux":
    set_parent_death_signal()
