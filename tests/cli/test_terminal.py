"""The output of `Terminal`, on a terminal and piped."""

import io
import re
import time

import pytest
from report_runs import SCRIPT, VERDICT, add_confirmation, create_run, finalize_run
from rich.console import Console

from raysweep.cli.terminal import Terminal
from raysweep.storage.data_summary import DataSummary
from raysweep.storage.records import SEARCH_GROUP

ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


class FakeClock:
    seconds = 1000.0

    def get_time(self):
        return self.seconds


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock()
    monkeypatch.setattr(time, "monotonic", fake_clock.get_time)
    return fake_clock


@pytest.fixture
def create_terminal(monkeypatch, clock):
    """A function that returns a `Terminal` and the buffer that it writes to."""

    def create_buffered_terminal(*, is_live):
        buffer = io.StringIO()
        options = {"file": buffer, "force_terminal": is_live, "get_time": clock.get_time, "width": 120, "height": 15}
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr("raysweep.cli.terminal.Console", lambda **defaults: Console(**defaults, **options))
        return Terminal(), buffer

    return create_buffered_terminal


def read_text(buffer):
    """Return the output without escape sequences, and with single spaces as its only whitespace."""
    return " ".join(ESCAPE_SEQUENCE.sub("", buffer.getvalue()).split())


def replay_search(terminal, run):
    with terminal.display_trials(SEARCH_GROUP, run, ["batch_size", "momentum"]) as handle_update:
        for record in run.records:
            handle_update(record, 12)


def test_piped_progress_is_rate_limited(create_terminal, clock):
    terminal, buffer = create_terminal(is_live=False)
    with terminal:
        for completed in range(51):
            terminal.update_progress("Decoding", completed, 50)
            clock.seconds += 1
    assert buffer.getvalue().splitlines() == [
        "Decoding: 10 of 50, about 40 s remaining",
        "Decoding: 40 of 50, about 10 s remaining",
        "Decoding: done in 50 s.",
    ]


def test_piped_progress_of_short_operation_prints_nothing(create_terminal):
    terminal, buffer = create_terminal(is_live=False)
    with terminal:
        for completed, total in [(0, 2), (1, 2), (2, 2), (0, 0)]:
            terminal.update_progress("Decoding", completed, total)
    assert buffer.getvalue() == ""


def test_live_progress_draws_bar_and_restores_cursor_after_exception(create_terminal):
    terminal, buffer = create_terminal(is_live=True)
    with pytest.raises(KeyboardInterrupt), terminal:
        terminal.update_progress("Decoding [bold]", 1000, 2000)
        terminal.update_progress("Encoding", 1, 4)
        raise KeyboardInterrupt
    assert "━ Decoding [bold]: 1,000 of 2,000" in read_text(buffer) and "Encoding: 1 of 4" in read_text(buffer)
    assert buffer.getvalue().rindex(SHOW_CURSOR) > buffer.getvalue().rindex(HIDE_CURSOR)


def test_data_summary_escapes_names_and_truncates_class_list(create_terminal):
    terminal, buffer = create_terminal(is_live=False)
    summary = DataSummary(
        fingerprint="",
        sizes={"train": 1280, "validation": 64},
        classes=["[red]\x1b[2J\udce9", *(f"c{index}" for index in range(1, 32))],
        class_counts={"train": [40] * 32, "validation": [2] * 32},
        notes=["Skipped 1 file."],
    )
    terminal.print_data_summary(summary)
    data_line, class_line, note = buffer.getvalue().splitlines()
    assert data_line == "Data: 1,280 train, 64 validation; 32 classes."
    assert class_line.startswith(r"By class: [red]\x1b[2J\udce9 40/2, c1 40/2, ")
    assert class_line.endswith(", c29 40/2 and 2 more.")
    assert note == "Skipped 1 file."


def test_piped_trials_print_one_line_per_finished_trial(create_terminal, tmp_path):
    terminal, buffer = create_terminal(is_live=False)
    run = create_run(tmp_path, 9)
    run.records[8].status = "running"
    replay_search(terminal, run)
    lines = buffer.getvalue().splitlines()
    assert lines[0] == "search: trial 0 completed at epoch 9, 9.0 s; batch_size=128 momentum=0.5; accuracy 91.89%"
    assert lines[7].startswith("search: trial 7 failed") and lines[7].endswith(f"ValueError: {SCRIPT}")
    assert lines[8:] == ["search: 1 completed, 1 failed, 6 pruned, 1 running."]


def test_live_trials_list_running_first_and_print_errors(create_terminal, tmp_path):
    terminal, buffer = create_terminal(is_live=True)
    run = create_run(tmp_path, 9)
    run.records[8].status = "running"
    replay_search(terminal, run)
    text = read_text(buffer)
    table = text.rpartition("search: 9 of 12 trials (1 completed, 1 failed, 6 pruned, 1 running)")[2]
    assert table.startswith(" trial status epochs time batch_size momentum accuracy")
    assert re.findall("running|completed|pruned|failed", table) == ["running", "completed", *["pruned"] * 5]
    assert f"ValueError: {SCRIPT}" in text and "trial 0 completed" not in text


@pytest.mark.parametrize("is_live", [False, True])
def test_result_shows_confirmation_table_and_verdict(create_terminal, tmp_path, is_live):
    terminal, buffer = create_terminal(is_live=is_live)
    baselines = {"logistic regression": {"test": {"accuracy": 0.5}}}
    terminal.print_result(finalize_run(add_confirmation(create_run(tmp_path, 4)), baselines=baselines))
    text = read_text(buffer)
    for expected in (
        "candidate search validation (used for selection) test time per run",
        "trial 0 (winner) 93.56% ± 0.42 92.00% ± 1.00 9.0 s defaults 91.89%",
        "Winner: trial 0, retrained on a new seed as trial 4 (learning_rate=0.001, batch_size=128, ",
        "Logistic regression: test 50.00%.",
        f"Mean test accuracy over 3 seeds: 92.00% (95% interval 85.00% to 97.00% on 100 examples). {VERDICT}",
        "Total time: 5.0 min.",
    ):
        assert expected in text
