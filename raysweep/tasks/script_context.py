"""Making a worker process look like the user's script, for code that depends on `sys.argv` or on pickling."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from raysweep.config.discovery import EXPERIMENT_FILE_MODULE

SUBSTITUTE_MARKER = "__raysweep_substitute__"


@dataclass(frozen=True, kw_only=True)
class ScriptContext:
    """It must be pickled together with the task, so that `definitions` are the objects that the task refers to."""

    argv: Sequence[str]
    module_files: Mapping[str, str | None]
    """The source file of "__main__" and of each module of `definitions`."""
    definitions: Sequence[Any]
    """The top-level classes and functions that are sent by value, and that workers therefore cannot import."""
    working_directory: Path = field(default_factory=Path.cwd)
    log_level: int = field(default_factory=lambda: logging.getLogger().level)

    def apply_to_process(self) -> None:
        sys.argv = list(self.argv)
        if self.working_directory.is_dir():
            os.chdir(self.working_directory)
        if (main_file := self.module_files["__main__"]) and (directory := str(Path(main_file).parent)) not in sys.path:
            sys.path.insert(0, directory)
        if self.log_level != logging.WARNING:
            logging.basicConfig(level=self.log_level)
        # multiprocessing's spawn method runs the file of `__main__` in each child, and joblib pickles it by value.
        if not vars(sys.modules["__main__"]).get(SUBSTITUTE_MARKER):
            _replace_main_module(main_file)
        for definition in self.definitions:
            if definition.__module__ == EXPERIMENT_FILE_MODULE:
                definition.__module__ = "__main__"
            if (name := definition.__module__) not in sys.modules:
                sys.modules[name] = _create_lazy_module(name, self.module_files[name])
            setattr(sys.modules[name], definition.__qualname__, definition)


def _replace_main_module(file: str | None) -> None:
    module = ModuleType("__main__")
    # The reference keeps Ray's own main module, whose code is still running, alive.
    vars(module).update({SUBSTITUTE_MARKER: sys.modules["__main__"]} | ({"__file__": file} if file else {}))
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    with Path(os.devnull).open() as null_file:  # `input()` then raises EOFError instead of blocking.
        os.dup2(null_file.fileno(), 0)


def _create_lazy_module(name: str, file: str | None) -> ModuleType:
    """Return a module that executes `file` only if a name is requested that was not sent by value."""
    spec = spec_from_file_location(name, file) if file and Path(file).is_file() else None
    if spec is None or spec.loader is None:
        return ModuleType(name)
    module, loader = module_from_spec(spec), spec.loader

    def load_attribute(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        del vars(module)["__getattr__"]
        received = dict(vars(module))
        loader.exec_module(module)
        vars(module).update({key: value for key, value in received.items() if not key.startswith("__")})
        return getattr(module, attribute)

    vars(module)["__getattr__"] = load_attribute
    return module
