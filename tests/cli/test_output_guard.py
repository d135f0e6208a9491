"""`predict` and `export` never replace an input or a file of a run."""

from dataclasses import replace
from pathlib import Path

import pytest
from report_runs import create_run, finalize_run

from raysweep.cli import main
from raysweep.cli.output_guard import check_output_file
from raysweep.storage.writer import RunWriter


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "other_run"):
        writer = RunWriter(**vars(finalize_run(create_run(name, 1))))
        writer.metadata = replace(writer.metadata, experiment=replace(writer.metadata.experiment, data="train.csv"))
        writer.save_metadata()
        writer.save_record(writer.records[0])
    for name in ("new.csv", "train.csv", "images/labels.csv", "model_copy/config.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("area,price\n1,2\n")
    Path("symbolic.csv").symlink_to("new.csv")
    Path("hard.csv").hardlink_to("new.csv")
    Path("symbolic.json").symlink_to("run/run.json")
    Path("hard.json").hardlink_to("run/trials/0000.json")
    Path("records").symlink_to("run/trials")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "predict run new.csv --out new.csv",
        "predict run new.csv --out images/../new.csv",
        "predict run symbolic.csv --out new.csv",
        "predict run new.csv --out symbolic.csv",
        "predict run new.csv --out hard.csv",
        "predict run images --out images/labels.csv",
        "predict run new.csv --out train.csv",
        "predict run new.csv --out run/trials.csv",
        "predict run/model new.csv --out run/summary.json",
        "predict model_copy new.csv --out model_copy/config.json",
        "export run run/run.json",
        "export run run/backup/run.json",
        "export run run/mistakes.json",
        "export run records/0001.json",
        "export run symbolic.json",
        "export run hard.json",
        "export run other_run/summary.json",
        "export run train.csv",
    ],
)
def test_protected_file_is_not_written(command, capsys):
    files = read_files()
    assert main(command.split()) == 1
    assert f"The output file {command.split()[-1]} " in capsys.readouterr().err
    assert read_files() == files


@pytest.mark.parametrize("file", ["trials.csv", "run/mine.csv", "run/mine.json", "run/mine.parquet"])
def test_earlier_output_is_replaced(file):
    assert [main(["export", "run", file]) for _ in range(2)] == [0, 0]


def test_earlier_predictions_in_an_input_directory_can_be_replaced():
    Path("images/predictions.csv").write_text("input,label,probability\n")
    check_output_file("images/predictions.csv", "run", ["images"])
