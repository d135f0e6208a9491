"""The Ray actor that runs both mapped functions and Tune trainables, so that a worker imports its modules only once.

The driver starts workers before it imports torch and `ray.tune`, so this module imports them only in methods.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from raysweep.config.errors import ComputationError, SweepError
from raysweep.config.imports import pause_garbage_collection
from raysweep.data.cache import CachedArray
from raysweep.training.resources import TrialResources
from raysweep.tuning.node_cache import NodeCache
from raysweep.tuning.ray_errors import get_last_line

if TYPE_CHECKING:
    import torch
    from ray import tune


@dataclass(frozen=True, kw_only=True)
class MapRequest:
    """What all items of one `WorkerPool.map_items` call share."""

    function: Callable[[Any, "torch.device"], Any]
    arrays: Sequence[CachedArray]
    node_cache: NodeCache


class SweepWorker:
    def __init__(self, resources: TrialResources, module_names: Sequence[str] = ()) -> None:
        with pause_garbage_collection():
            for name in ("raysweep.tuning.trainable", *module_names):
                import_module(name)
        self.resources = resources
        self.initial_directory = Path.cwd()
        self.is_reusable = True
        self.trainable: tune.Trainable | None = None
        self.loaded_request: tuple[ray.ObjectRef, MapRequest, torch.device] | None = None

    def preload_modules(self, preload_refs: list[ray.ObjectRef]) -> bool:
        """Deserialize an object, usually the task, to import the modules that it refers to. Return `is_healthy()`."""
        from raysweep.training.device import preload_torch_modules

        with pause_garbage_collection():
            (preload,) = ray.get(preload_refs)
            if getattr(preload, "can_profile", False) and preload.script_context:  # It may use torch's optimizers.
                preload_torch_modules()
        return self.is_healthy()

    def is_healthy(self) -> bool:
        """Return whether this process can accept more work."""
        import torch

        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # Raises if an earlier kernel corrupted the CUDA context.
        except RuntimeError:
            return False
        return self.is_reusable and self.trainable is None

    def map_item(self, request_refs: list[ray.ObjectRef], item: object) -> Any:
        """Apply a MapRequest's function to `item`. Errors are returned, because Ray logs unretrieved exceptions.

        The request's reference is in a list, because Ray would otherwise deserialize the request for every item.
        """
        from raysweep.training.device import configure_device
        from raysweep.training.trial_runner import describe_trial_error

        (request_ref,) = request_refs
        try:
            if self.loaded_request is None or self.loaded_request[0] != request_ref:
                self.loaded_request = None
                request = ray.get(request_ref)
                request.node_cache.fetch_arrays(request.arrays)
                self.loaded_request = request_ref, request, configure_device(self.resources)
            _, request, device = self.loaded_request
            return request.function(item, device)
        except ray.exceptions.RaySystemError as error:
            return SweepError(f"A Ray worker cannot deserialize the task: {get_last_line(error)}")
        except Exception as error:  # Described here, while the traceback still holds the user's frame.
            is_computation_error = isinstance(error, ComputationError) or not isinstance(error, SweepError)
            error_type = ComputationError if is_computation_error else SweepError
            return error_type(describe_trial_error(error, self.resources))

    def start_trainable(self, trainable_class: type["tune.Trainable"], arguments: dict[str, Any]) -> None:
        from raysweep.data.device_cache import reset_evicted_arrays

        reset_evicted_arrays()  # The previous stage's trials may have needed more GPU memory than this one's.
        self.loaded_request = None
        self.is_reusable = False
        self.trainable = trainable_class(**arguments)
        self.is_reusable = True

    def call_trainable(self, method_name: str, /, *args: object, **kwargs: object) -> Any:
        """Forward a call from Tune. If the call fails, the process is not reused, as with Tune's own actors."""
        try:
            if method_name == "stop":
                return self._stop_trainable()
            return getattr(self.trainable, method_name)(*args, **kwargs)
        except BaseException:
            self.is_reusable = False
            raise

    def _stop_trainable(self) -> None:
        trainable, self.trainable = self.trainable, None
        assert trainable is not None
        # reset_config joins the thread of a user's loop, and returns False if that is still running.
        self.is_reusable = self.is_reusable and trainable.reset_config(trainable.config)
        trainable.stop()
        os.chdir(self.initial_directory)
