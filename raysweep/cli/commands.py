"""The `raysweep` command: its argument parser and subcommands."""

import argparse
import difflib
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, get_args

from raysweep.cli.launch import launch_refit, launch_sweep
from raysweep.config.discovery import list_built_in_names
from raysweep.config.errors import SweepError, describe_exception, find_user_frame
from raysweep.config.experiment import SearcherName
from raysweep.config.imports import keep_imports_frozen
from raysweep.config.objective import BUILT_IN_METRICS
from raysweep.config.options import Options
from raysweep.config.version import VERSION

INTERRUPTED_EXIT_CODE = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See `{self.prog} --help`.\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        parsed, extra = super().parse_known_args(args, namespace)
        if extra:
            matches = difflib.get_close_matches(
                extra[0].partition("=")[0], self._option_string_actions, n=1, cutoff=0.7
            )
            self.error(f"unknown argument {extra[0]}" + (f" (did you mean {matches[0]}?)" if matches else ""))
        return parsed, extra


def _parse_assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise argparse.ArgumentTypeError(f"needs NAME=VALUE, not {text!r}")
    return name.strip(), value.strip()


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", metavar="NAME|FILE.py", help=f"your own file, or: {', '.join(list_built_in_names())}")
    add("--data", metavar="PATH|HUB_ID", help="a directory, zip, Parquet or CSV file, or a Hub dataset")
    add(
        "--out",
        metavar="RUN",
        help="the run directory or s3:// URI; an existing run resumes (default: under runs/)",
    )
    add("--budget", metavar="45m", help="the time for the whole job; trials and epochs are fitted to it")
    add("--dry-run", action="store_true", help="time a few steps, print the plan and write no run")
    add("--trials", type=int, metavar="N", help="trials in the search")
    add("--epochs", type=float, metavar="N", help="the full length of a search trial, or its limit if searched")
    add("--refine-trials", type=int, metavar="N", help="trials in the refine stage (0 skips it)")
    add("--refine-epochs", type=float, metavar="N", help="the full length of a refine trial")
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="seeds the search, the trials and drawn splits (default: 0)",
    )
    add(
        "--seeds",
        type=int,
        metavar="N",
        help="new seeds for the confirmation (default: 2 and the search's; 0 skips it)",
    )
    add("--metric", metavar="NAME", help=f"the metric to optimize: {', '.join(BUILT_IN_METRICS)}")
    add("--searcher", metavar="NAME", help=", ".join(get_args(SearcherName)))
    add("--warm-start", metavar="RUN", help="start the search with the best configurations of an earlier run")
    add(
        "--set",
        type=_parse_assignment,
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="pin a hyperparameter or change a task setting",
    )
    add("--gpus-per-trial", type=float, metavar="F", help="0.25 packs four trials on a device (default: measured)")
    add("--cpus-per-trial", type=int, metavar="N", help="CPU threads per trial (default: 1)")
    add("--max-concurrent-trials", type=int, metavar="N", help="the most trials at once (default: as many as fit)")


def _build_options(arguments: argparse.Namespace) -> Options:
    values = {name: value for name, value in vars(arguments).items() if name in Options.__dataclass_fields__}
    values["set"] = dict(arguments.set)
    return Options(**values)


def _print_message(text: str) -> None:
    from raysweep.report.formatting import escape_surrogates

    print(escape_surrogates(text))


def _run_sweep(arguments: argparse.Namespace) -> None:
    launch_sweep(arguments.experiment, _build_options(arguments))


def _submit_sweep(arguments: argparse.Namespace) -> int:
    from raysweep.cluster.submit import submit_sweep

    return submit_sweep(arguments.experiment, _build_options(arguments), detach=arguments.detach)


def _export_run(arguments: argparse.Namespace) -> None:
    is_model = arguments.file.partition("?")[0].lower().endswith(".onnx")
    (_export_onnx_model if is_model else _export_table)(arguments)


def _export_onnx_model(arguments: argparse.Namespace) -> None:
    from raysweep.cli.output_guard import check_output_file
    from raysweep.report.dataframes import write_file

    if arguments.history:
        raise SweepError("--history applies to a table, not to an .onnx file.")
    check_output_file(arguments.file, arguments.run)
    from raysweep.inference.onnx_export import convert_to_onnx

    model = convert_to_onnx(arguments.run)
    write_file(arguments.file, model.content)
    _print_message(f"Wrote {arguments.file}. In ONNX Runtime, it differed from PyTorch by {model.max_difference:.1g}.")


def _export_table(arguments: argparse.Namespace) -> None:
    from raysweep.cli.output_guard import check_output_file
    from raysweep.report.dataframes import write_table
    from raysweep.report.run import Run

    run = Run.from_location(arguments.run)
    check_output_file(arguments.file, arguments.run)
    table = run.history if arguments.history else run.trials
    write_table(table, arguments.file)
    _print_message(f"Wrote {len(table)} rows to {arguments.file}.")


def _rebuild_report(arguments: argparse.Namespace) -> None:
    from raysweep.report.html import write_report
    from raysweep.report.run import Run

    run = Run.from_location(arguments.run)
    write_report(run, is_live=run.is_live)
    _print_message(f"Wrote {run.location.rstrip('/')}/report.html.")


def _compare_runs(arguments: argparse.Namespace) -> None:
    from raysweep.cli.compare import compare_runs

    compare_runs(arguments.runs, arguments.out)


def _refit_winner(arguments: argparse.Namespace) -> None:
    launch_refit(arguments.run, arguments.data, arguments.experiment)


def _predict_inputs(arguments: argparse.Namespace) -> None:
    from raysweep.cli.output_guard import check_output_file
    from raysweep.report.dataframes import format_csv, get_table_format, write_table

    if arguments.out is not None:
        get_table_format(arguments.out)
        check_output_file(arguments.out, arguments.run, arguments.inputs)
    with warnings.catch_warnings(record=True) as caught:
        from raysweep.inference.predictor import Predictor

        table = Predictor(arguments.run).predict(arguments.inputs, all_probabilities=arguments.all_probabilities)
    for warning in caught:
        print(warning.message, file=sys.stderr)
    if arguments.out is None:
        print(format_csv(table), end="")
    else:
        write_table(table, arguments.out)
        _print_message(f"Wrote {len(table)} rows to {arguments.out}.")


def _list_or_clear_cache(arguments: argparse.Namespace) -> None:
    from raysweep.data.cache_contents import clear_cache, list_cache

    _print_message(clear_cache() if arguments.clear else "\n".join(list_cache()))


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="raysweep", description="Hyperparameter sweeps on Ray Tune with ASHA.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, action: Callable[[argparse.Namespace], int | None], summary: str) -> Any:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(action=action)
        return subparser

    run = add_command("run", _run_sweep, "run or resume a sweep")
    _add_run_options(run)
    run.add_argument("--address", metavar="HEAD:6379|auto", help="a Ray cluster to join (default: a private Ray)")

    submit = add_command("submit", _submit_sweep, "run a sweep on a Ray cluster as a job, and follow its log")
    _add_run_options(submit)
    submit.add_argument("--address", metavar="http://HEAD:8265", required=True, help="the cluster's dashboard")
    submit.add_argument("--detach", action="store_true", help="return once the cluster has accepted the sweep")

    export = add_command("export", _export_run, "write a run's trials as a table, or its model as ONNX")
    export.add_argument("run", metavar="RUN", help="a run or, for ONNX, also a model directory such as RUN/refit")
    export.add_argument("file", metavar="FILE.csv|.parquet|.json|.onnx")
    export.add_argument("--history", action="store_true", help="write one row per evaluation instead of one per trial")

    add_command("report", _rebuild_report, "rebuild a run's report.html, finished or not").add_argument(
        "run", metavar="RUN"
    )

    compare = add_command("compare", _compare_runs, "print the results of several runs in one table")
    compare.add_argument("runs", nargs="+", metavar="RUN")
    compare.add_argument("--out", metavar="FILE.html", help="also write a page, with charts and the changed settings")

    refit = add_command("refit", _refit_winner, "train a run's winner on all labeled data, into RUN/refit")
    refit.add_argument("run", metavar="RUN")
    refit.add_argument("--data", metavar="PATH", help="the run's data, if it has moved")
    refit.add_argument("--experiment", metavar="FILE.py", help="the file with your own task, which is executed")

    predict = add_command("predict", _predict_inputs, "apply a run's model to images or tables")
    predict.add_argument("run", metavar="RUN", help="a run, or a copy of its model directory")
    predict.add_argument("inputs", nargs="+", metavar="INPUT", help="image files, directories of them, or tables")
    predict.add_argument("--out", metavar="FILE.csv", help="also .parquet or .json (default: print CSV)")
    predict.add_argument("--all-probabilities", action="store_true", help="add a column probability_CLASS per class")

    cache = add_command("cache", _list_or_clear_cache, "list the cached images, weights and trunk outputs")
    cache.add_argument("--clear", action="store_true", help="delete the entries that no running sweep uses")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # This process is the command's own. Its exit would otherwise traverse every imported library.
        keep_imports_frozen()
    arguments = build_parser().parse_args(argv)
    return run_with_exit_code(lambda: arguments.action(arguments))


def run_with_exit_code(action: Callable[[], int | None]) -> int:
    """Run `action` and return the exit code. Input, environment and user-code errors are printed as one line."""
    try:
        return action() or 0
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_CODE
    except Exception as error:
        if not isinstance(error, SweepError | OSError) and find_user_frame(error) is None:
            raise
        print(f"Error: {describe_exception(error)}", file=sys.stderr)
        return 1


def run_built_in(name: str) -> NoReturn:
    """The entry point of `python -m raysweep.experiments.NAME`."""
    sys.exit(main(["run", name, *sys.argv[1:]]))
