"""The `compare` command."""

from collections.abc import Sequence
from dataclasses import replace

from raysweep.cli.output_guard import check_page_file
from raysweep.cli.terminal import Terminal
from raysweep.report.comparison import RunResult, build_results_table, list_comparability_warnings
from raysweep.report.dataframes import write_file
from raysweep.report.run import Run
from raysweep.report.table import DisplayTable

COLUMN_PADDING = 3
TRANSPOSED_COLUMN_WIDTH = 26


def compare_runs(locations: Sequence[str], output_file: str | None) -> None:
    """Print a table of the runs at `locations` and, if `output_file` is given, write a page to it."""
    if output_file is not None:
        check_page_file(output_file, locations)
    runs = [Run.from_location(location) for location in dict.fromkeys(locations)]
    results = list(map(RunResult.from_run, runs))
    with Terminal() as terminal:
        _print_results(terminal, build_results_table(results))
        for warning in list_comparability_warnings(runs):
            terminal.print_line(warning, "yellow")
        if output_file is not None:
            from raysweep.report.html.comparison import render_comparison

            write_file(output_file, render_comparison(results))
            terminal.print_line(f"Wrote {output_file.partition('?')[0]}.")


def _print_results(terminal: Terminal, table: DisplayTable) -> None:
    """Print a row per run or, if that is too wide for the terminal, a column per run."""
    console = terminal.console
    width = sum(
        max(len(column), *(len(row.cells[index].text) for row in table.rows)) + COLUMN_PADDING
        for index, column in enumerate(table.columns)
    )
    if not terminal.is_live:
        console.width = max(console.width, width)
    if width <= console.width:
        terminal.print_table(table)
        return
    run_count = max(console.width // TRANSPOSED_COLUMN_WIDTH - 1, 1)
    for start in range(0, len(table.rows), run_count):
        terminal.print_table(replace(table, rows=table.rows[start : start + run_count]).transpose())
        terminal.print_line("")
