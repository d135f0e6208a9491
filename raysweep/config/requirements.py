"""The packages that a sweep requires on a cluster node. This module runs before they are known to be installed."""

import ast
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from raysweep.config.errors import SweepError


@dataclass(frozen=True, kw_only=True)
class Requirements:
    packages: Sequence[str]
    """PEP 508 requirement strings."""
    modules: Sequence[str]
    """The top-level modules that the experiment's code imports."""

    def find_missing(self) -> list[str]:
        """Return the requirements that this machine does not satisfy."""
        missing = []
        for requirement in map(Requirement, self.packages):
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                missing.append(str(requirement))
            else:
                if not requirement.specifier.contains(version, prereleases=True):
                    missing.append(f"{requirement} (installed: {version})")
        return missing + [name for name in self.modules if find_spec(name) is None]


def get_requirements(file: Path | None) -> Requirements:
    """Return the requirements of raysweep and, if given, of the experiment `file`."""
    declared = map(Requirement, metadata.requires("raysweep") or [])
    packages = [str(item) for item in declared if item.marker is None or item.marker.evaluate({"extra": ""})]
    return Requirements(packages=packages, modules=sorted(collect_imports(file)[1]) if file else [])


def collect_imports(file: Path, search_directory: Path | None = None) -> tuple[set[Path], set[str]]:
    """Return `file` with the local modules that it imports transitively, and the external modules that they import.

    Local modules are those in `search_directory`, by default the directory of `file`.
    """
    directory = search_directory or file.parent
    files, pending = {file}, [file]
    modules: set[str] = set()
    while pending:
        for name, is_required in _iter_imports(_parse_file(pending.pop()), is_required=True):
            if name == "raysweep":
                continue
            local_files = {*directory.glob(f"{name}.py"), *directory.glob(f"{name}/**/*.py")}
            pending += local_files - files
            files |= local_files
            if is_required and not local_files and name not in sys.stdlib_module_names:
                modules.add(name)
    return files, modules


def _parse_file(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise SweepError(f"SyntaxError: {error.msg} (at {file}:{error.lineno})") from error


def _iter_imports(node: ast.AST, *, is_required: bool) -> Iterator[tuple[str, bool]]:
    """Yield each imported top-level module, and whether it is required. An import under `if` or `try` is not."""
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], is_required) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0], is_required
    for child in ast.iter_child_nodes(node):
        yield from _iter_imports(child, is_required=is_required and not isinstance(node, ast.If | ast.Try))
