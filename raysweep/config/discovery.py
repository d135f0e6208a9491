"""Resolving an experiment from the name of a built-in one or from a Python file."""

import importlib
import pkgutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from raysweep.config.errors import SweepError, describe_exception, make_unknown_name_error
from raysweep.config.experiment import Experiment

BUILT_IN_PACKAGE = "raysweep.experiments"
EXPERIMENT_FILE_MODULE = "raysweep_experiment_file"


def list_built_in_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(BUILT_IN_PACKAGE).__path__)]


def find_experiment(target: str) -> Experiment[Any]:
    if target in list_built_in_names():
        experiment: Experiment[Any] = importlib.import_module(f"{BUILT_IN_PACKAGE}.{target}").experiment
        return experiment
    file = Path(target).expanduser()
    if file.suffix != ".py":
        raise make_unknown_name_error("experiment", target, list_built_in_names())
    if not file.is_file():
        raise SweepError(f"No such file: {target}.")
    names = vars(_execute_file(file.absolute()))
    experiments = [value for value in names.values() if isinstance(value, Experiment)]
    if isinstance(names.get("experiment"), Experiment):
        experiments = [names["experiment"]]
    if len(experiments) != 1:
        raise SweepError(f"{target} must define exactly one experiment: experiment = raysweep.Experiment(...).")
    return replace(experiments[0], name=file.stem) if experiments[0].name == Experiment.name else experiments[0]


def _execute_file(file: Path) -> ModuleType:
    """Execute `file` with its directory on `sys.path`, like a script, but under a name other than `__main__`."""
    module = sys.modules[EXPERIMENT_FILE_MODULE] = ModuleType(EXPERIMENT_FILE_MODULE)
    module.__file__ = str(file)
    sys.path.insert(0, str(file.parent))
    argv, sys.argv = sys.argv, [str(file)]  # The file's own argparse must not see raysweep's options.
    try:
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    except SweepError as error:
        raise SweepError(f"{file.name}: {error}") from error
    except (Exception, SystemExit) as error:
        raise SweepError(describe_exception(error)) from error
    finally:
        sys.argv = argv
    return module
