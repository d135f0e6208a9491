"""Digests of user code and of the values that it references, to detect that a run's results are stale.

Functions are hashed by their bytecode, so the result is the same in a file and in a notebook, and is independent of
comments, docstrings and line numbers. Installed libraries are hashed by name only.
"""

import ast
import dis
import hashlib
import inspect
import os
import pickle
import random
import sys
from collections.abc import Iterator, Mapping, MappingView
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch

from raysweep.config.domains import Scalar
from raysweep.config.errors import is_library_file
from raysweep.config.experiment import Experiment
from raysweep.config.requirements import collect_imports
from raysweep.config.space import is_searched

DIGEST_LENGTH = 16
_PROCESS_STATE = (os.environ, *map(attrgetter("__self__"), (random.random, np.random.rand)))
"""The environment and the global random generators differ in every process. Trials reseed the generators."""


def compute_code_digests(roots: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest, by name, of each of `roots` and of each user function, class and global that they reach."""
    hasher = _CodeHasher()
    for name, value in roots.items():
        hasher.add_entry(name, value)
    return hasher.digests


class _CodeHasher:
    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._visited: dict[int, tuple[Any, str]] = {}
        """By object id, the object, which this keeps alive, and its digest."""

    def add_entry(self, name: str, value: Any) -> None:
        digest = self._hash_value(value)
        # Several objects can share a name, as lambdas do.
        self.digests[name] = _hash_bytes((self.digests.get(name, "") + digest).encode())

    def _hash_value(self, value: Any) -> str:
        if isinstance(value, Scalar):
            return repr(value)
        if isinstance(value, bytes | bytearray | pickle.PickleBuffer):
            return _hash_bytes(value.raw() if isinstance(value, pickle.PickleBuffer) else value)
        if id(value) not in self._visited:
            self._visited[id(value)] = value, "cycle"
            parts = ",".join(map(self._hash_value, self._list_parts(value)))
            self._visited[id(value)] = value, _hash_bytes(f"{type(value).__qualname__}({parts})".encode())
        return self._visited[id(value)][1]

    def _list_parts(self, value: Any) -> list[Any]:
        """Return the values that determine the behavior of `value`."""
        if isinstance(value, Experiment) or is_searched(value):
            return []  # A run may be extended with other ranges and sizes.
        if any(value is state for state in _PROCESS_STATE):
            return []
        if type(value) in (list, tuple) or isinstance(value, MappingView):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return [part for item in value.items() for part in item]
        if isinstance(value, set | frozenset):
            return sorted(map(self._hash_value, value))
        if isinstance(value, torch.Tensor | np.ndarray | pd.DataFrame | pd.Series | pd.Index):
            return _list_array_parts(value)
        if isinstance(value, CodeType):
            return _list_code_parts(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, FunctionType):
            return self._list_function_parts(value)
        if isinstance(value, type | ModuleType):
            return self._list_namespace_parts(value)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # lru_cache, staticmethod and the like.
            return [value.__wrapped__ if inspect.isdatadescriptor(wrapped) else wrapped]
        return [type(value), *_reduce_object(value)]

    def _list_function_parts(self, function: FunctionType) -> list[Any]:
        closure = list(_iter_closure_values(function))
        if is_library_file(function.__code__.co_filename):  # A library's decorator holds the user's function.
            registry = vars(function).get("registry")  # The implementations of a singledispatch function.
            return [function.__code__.co_qualname, list(filter(callable, closure)), registry]
        self.add_entry(
            function.__qualname__,
            [function.__code__, function.__defaults__, function.__kwdefaults__, closure, vars(function)],
        )
        for instruction in _iter_instructions(function.__code__):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                self._add_global(name, function.__globals__[name])
            elif instruction.opname == "LOAD_GLOBAL" and name in ("globals", "eval"):  # Any callable may be selected.
                for name, value in list(function.__globals__.items()):
                    if isinstance(value, FunctionType | type) and not name.startswith("_"):
                        self.add_entry(name, value)
            elif instruction.opname == "IMPORT_NAME":
                for file in _find_imported_files(name.partition(".")[0] or function.__globals__.get("__package__")):
                    self.add_entry(file.name, _normalize_source(file))
        return [function.__qualname__]

    def _list_namespace_parts(self, namespace: type | ModuleType) -> list[Any]:
        if isinstance(namespace, ModuleType):
            if _is_user_module(namespace):
                for name, value in list(vars(namespace).items()):
                    if not name.startswith("__"):
                        self._add_global(name, value)
            return [namespace.__name__]
        if not _is_user_module(sys.modules.get(namespace.__module__)):
            return [namespace.__module__, namespace.__qualname__]
        # Dunder data, such as __doc__ and __firstlineno__, does not affect behavior.
        members = {
            name: value for name, value in vars(namespace).items() if not name.startswith("__") or callable(value)
        }
        self.add_entry(namespace.__qualname__, [namespace.__bases__, members])
        return [namespace.__qualname__]

    def _add_global(self, name: str, value: Any) -> None:
        if name not in ("__file__", "__name__", "__doc__"):  # These change when the code is moved or imported.
            self.add_entry(name, value)


def _hash_bytes(content: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def _list_array_parts(array: Any) -> list[Any]:
    """Return the content without the memory layout or address, which the pickled form depends on."""
    if isinstance(array, pd.DataFrame):
        return [array.index, *(column for _, column in array.items())]
    if isinstance(array, pd.Series | pd.Index):
        return [array.name, str(array.dtype), array.to_numpy(), getattr(array, "index", None)]
    if isinstance(array, torch.Tensor):
        values = None if array.is_meta else array.detach().cpu().to_dense().resolve_conj().contiguous().flatten()
        return [str(array.dtype), tuple(array.shape), None if values is None else values.view(torch.uint8).numpy()]
    flat = np.asarray(array).ravel()
    return [
        str(array.dtype),
        array.shape,
        flat.tolist() if flat.dtype.hasobject else _hash_bytes(flat.view(np.uint8).data),
    ]


def _list_code_parts(code: CodeType) -> list[Any]:
    variadic_flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    # dis does not resolve the constant of KW_NAMES, which holds a call's keyword names.
    instructions = [
        (entry.opname, code.co_consts[entry.arg or 0] if entry.opcode in dis.hasconst else entry.argval)
        for entry in dis.get_instructions(code)
        if entry.opname != "NOP"
    ]
    return [code.co_varnames, code.co_argcount, variadic_flags, code.co_exceptiontable, instructions]


def _reduce_object(value: Any) -> list[Any]:
    """Return the state that pickle would save, or nothing for a resource such as an open file or a lock."""
    try:
        reduced = value.__reduce_ex__(5)
    except Exception:  # Objects refuse to be pickled with arbitrary exception types.
        return []
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if index > 2 and isinstance(part, Iterator) else part for index, part in enumerate(reduced)]


def _iter_closure_values(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is unassigned.
            yield cell.cell_contents


def _is_user_module(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    locations = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    return any(isinstance(location, str) and not is_library_file(location) for location in locations)


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of the functions, classes and comprehensions nested in it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _iter_instructions(instruction.argval)


def _find_imported_files(module_name: str | None) -> list[Path]:
    """Return the user's source files behind an import statement, without executing them."""
    spec = find_spec(module_name) if module_name and module_name != "__main__" else None
    if spec is None:
        return []
    locations = spec.submodule_search_locations or [str(spec.origin)] * spec.has_location
    files: set[Path] = set()
    for path in (Path(location) for location in locations if not is_library_file(location)):
        for file in path.rglob("*.py") if path.is_dir() else [path] * (path.suffix == ".py"):
            if file not in files:
                files |= collect_imports(file, path.parent)[0]
    return sorted(files)


def _normalize_source(file: Path) -> str:
    return ast.unparse(ast.parse(file.read_bytes()))
