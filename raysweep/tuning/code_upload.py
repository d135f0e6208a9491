"""Send the user's code to the workers, which cannot import a script or an experiment file by name."""

import inspect
import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

from raysweep.config.discovery import EXPERIMENT_FILE_MODULE
from raysweep.config.errors import SweepError, get_first_line, is_library_file
from raysweep.tasks.interface import LoadedTask
from raysweep.tasks.script_context import ScriptContext
from raysweep.tuning.compat import add_pickle_reducers


def get_experiment_file() -> Path | None:
    module = sys.modules.get(EXPERIMENT_FILE_MODULE)
    return None if module is None else Path(str(module.__file__))


@contextmanager
def share_user_code(task: LoadedTask[Any], space: object) -> Iterator[None]:
    """Pickle the experiment file and its sibling modules by value inside the block, and set `task.script_context`.

    Raise SweepError if `task` or `space` refers to a value that cannot be pickled.
    """
    experiment_file = get_experiment_file()
    with ExitStack() as stack:
        add_pickle_reducers(stack, REDUCERS)
        if experiment_file:
            stack.enter_context(_pickle_by_value([sys.modules[EXPERIMENT_FILE_MODULE]]))
        siblings = stack.enter_context(ExitStack())
        siblings.enter_context(_pickle_by_value(_list_sibling_modules(experiment_file) if experiment_file else []))
        if task.input_digests:
            try:
                definitions = _collect_definitions([task, space])
            except SweepError:
                siblings.close()  # Each worker then imports the siblings, and so creates its own connections.
                definitions = _collect_definitions([task, space])
            files = {item.__module__: _get_module_file(item.__module__) for item in definitions}
            main_file = str(experiment_file) if experiment_file else _get_module_file("__main__")
            task.script_context = ScriptContext(
                argv=[str(experiment_file)] if experiment_file else list(sys.argv),
                module_files=files | {"__main__": main_file},
                definitions=definitions,
            )
        yield


def _get_module_file(name: str) -> str | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return str(Path(file).absolute()) if file and not is_library_file(file) else None


def _list_sibling_modules(experiment_file: Path) -> list[ModuleType]:
    directory, siblings = experiment_file.parent, []
    for name, module in list(sys.modules.items()):
        file, package = vars(module).get("__file__") if module else None, name.partition(".")[0]
        is_sibling = isinstance(file, str) and (
            Path(file) == directory / f"{package}.py" or Path(file).is_relative_to(directory / package)
        )
        if is_sibling and package != "raysweep" and module.__name__ == name:
            siblings.append(module)
    return siblings


@contextmanager
def _pickle_by_value(modules: list[ModuleType]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _NullFile:
    def write(self, content: object) -> None:
        pass


def _collect_definitions(value: object) -> list[Any]:
    """Return the top-level classes and functions that pickling `value` sends by value."""
    visited: list[Any] = []

    class RecordingPickler(cloudpickle.CloudPickler):
        def reducer_override(self, item: object) -> Any:
            reduced = super().reducer_override(item)
            if reduced is not NotImplemented:
                visited.append(item)
            return reduced

    try:
        RecordingPickler(_NullFile(), protocol=5, buffer_callback=lambda buffer: None).dump(value)
    except Exception as error:  # Objects refuse to be pickled with arbitrary exception types.
        raise SweepError(
            f"{_describe_unpicklable_value(visited)} cannot be sent to the workers ({get_first_line(error)}). "
            "Create it inside the function that uses it."
        ) from error
    return [item for item in visited if getattr(sys.modules.get(item.__module__), item.__qualname__, None) is item]


def _describe_unpicklable_value(definitions: list[Any]) -> str:
    for function in reversed(definitions):
        if isinstance(function, FunctionType):
            with suppress(ValueError):  # A variable of the closure is unassigned.
                variables = inspect.getclosurevars(function)
                for name, value in {**variables.globals, **variables.nonlocals}.items():
                    if not isinstance(value, FunctionType | type) and not _can_pickle(value):
                        return f"The variable {name}, which {function.__name__}() uses,"
    return "A value that the experiment refers to"


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _reduce_text_file(file: io.TextIOWrapper) -> Any:
    """Reopen a log file for appending, and pickle any other file as cloudpickle does."""
    name = getattr(file, "name", None)
    if not file.closed and file.writable() and isinstance(name, str) and Path(name).is_file():
        return open, (str(Path(name).absolute()), "a", 1, file.encoding)
    return _reduce_file_by_default(file)


def _reduce_cached_function(function: Any) -> Any:
    """cloudpickle sends the result of `lru_cache` by name, even from a module that workers cannot import."""
    is_importable = function.__module__ not in ("__main__", *cloudpickle.list_registry_pickle_by_value())
    if is_importable and "<locals>" not in function.__qualname__:
        return function.__reduce__()
    return _add_cache, (function.__wrapped__, function.cache_parameters())


def _add_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


_reduce_file_by_default = cloudpickle.CloudPickler.dispatch_table[io.TextIOWrapper]
REDUCERS: dict[type, Callable[[Any], Any]] = {
    io.TextIOWrapper: _reduce_text_file,
    type(lru_cache(print)): _reduce_cached_function,
    type(threading.Lock()): lambda lock: (threading.Lock, ()),
    type(threading.RLock()): lambda lock: (threading.RLock, ()),
}
