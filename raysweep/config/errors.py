"""The user-facing exception type, and one-line descriptions of other exceptions."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
LIBRARY_DIRECTORIES = [PACKAGE_DIRECTORY, *(Path(sysconfig.get_path(key)) for key in ("stdlib", "purelib", "scripts"))]


class SweepError(Exception):
    """Invalid input or an environment failure. The command line prints its message without a traceback."""


class ComputationError(SweepError):
    """A function raised on a worker, or its result is not finite. A lost worker or a full disk is not such an error."""


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> SweepError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest match if there is one."""
    names = list(valid_names)
    matches = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(names)}."
    return SweepError(f"Unknown {kind} {name!r}. {hint}")


def is_library_file(filename: str) -> bool:
    """Return whether `filename` belongs to raysweep, the standard library or an installed package."""
    file = Path(filename)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed or filename.startswith("<frozen") or any(map(file.is_relative_to, LIBRARY_DIRECTORIES))


def find_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    """Return the innermost traceback frame outside raysweep and the installed libraries."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not (is_library_file(frame.filename) or frame.filename.startswith("<") or frame.filename.endswith(".pyx")):
            return frame
    return None


def describe_exception(error: BaseException) -> str:
    """Return one line with the exception's type and message, and its source location if that is in user code."""
    if isinstance(error, SweepError):
        return str(error)
    frame = find_user_frame(error)
    location = f" (at {frame.filename}:{frame.lineno}{f': {frame.line}' if frame.line else ''})" if frame else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{location}"


def get_first_line(error: BaseException) -> str:
    """Return the first line of the exception's message, or its type name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
