"""Hyperparameter sweeps on Ray Tune with ASHA early stopping."""

import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":  # The imports below need POSIX signals.
    sys.exit(
        "raysweep does not run on Windows itself. Install it in WSL: https://learn.microsoft.com/windows/wsl/install"
    )

from raysweep.api import forecast, load, predict, refit, run
from raysweep.config.domains import choice, integer, loguniform, only_if, ordered, uniform
from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment, Refine
from raysweep.config.version import VERSION
from raysweep.tasks.image import ViTConfig, ViTTask
from raysweep.tasks.loop import LoopTask, Trial
from raysweep.tasks.loop.callbacks import add_trial_callback
from raysweep.tasks.resnet import ResNetConfig, ResNetTask
from raysweep.tasks.tabular import TabularConfig, TabularTask
from raysweep.tasks.torch import Splits, TorchTask

if TYPE_CHECKING:
    from raysweep.inference.predictor import Predictor
else:

    def __getattr__(name: str) -> type:
        """Import `Predictor` on first use, because it imports torch."""
        if name != "Predictor":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from raysweep.inference.predictor import Predictor

        return Predictor


__version__ = VERSION
__all__ = [
    "Experiment",
    "LoopTask",
    "Predictor",
    "Refine",
    "ResNetConfig",
    "ResNetTask",
    "Splits",
    "SweepError",
    "TabularConfig",
    "TabularTask",
    "TorchTask",
    "Trial",
    "ViTConfig",
    "ViTTask",
    "add_trial_callback",
    "choice",
    "forecast",
    "integer",
    "load",
    "loguniform",
    "only_if",
    "ordered",
    "predict",
    "refit",
    "run",
    "uniform",
]
