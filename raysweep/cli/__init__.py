"""Argument parsing and terminal output. `--help` imports neither torch nor Ray."""

from raysweep.cli.commands import main, run_built_in

__all__ = ["main", "run_built_in"]
