"""Write the compatibility fixtures of the installed raysweep's run format.

    python tests/compatibility/write_fixtures.py tests/compatibility/format_N

Run it once per format version, with the release that introduces the format. Never regenerate an existing directory:
its purpose is to hold what that release wrote. The script uses only the public API and the command line.

    inputs.tar.xz   the files of experiments/, images, a table and a ViT checkpoint
    NAME.tar.xz     runs/EXPERIMENT-HASH/   the run, without report.html, which embeds megabytes of JavaScript
                    expected/               the command, the exported tables, the summary and the predictions

Commands run in a directory that holds both archives' contents, so every stored path is relative.
"""

import argparse
import io
import json
import os
import runpy
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image
from ray import tune

import raysweep
from raysweep.cli import main
from raysweep.tuning.runtime import ray_session

EXPERIMENTS_DIRECTORY = Path(__file__).absolute().parent / "experiments"
EXCLUDED_FILE_NAMES = ("report.html", ".lock")


@dataclass(frozen=True, kw_only=True)
class Fixture:
    experiment_file: str
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of `raysweep.run`, with the types that the command line parses them to."""
    prediction_input: str | None = None
    should_interrupt: Callable[[pd.DataFrame, bool], bool] | None = None
    """Called as a trial starts, with the trials table and whether that trial was paused. None: run to the end."""

    def get_arguments(self) -> list[str]:
        arguments = ["run", self.experiment_file]
        for name, value in self.options.items():
            values = [f"{key}={item}" for key, item in value.items()] if isinstance(value, dict) else [str(value)]
            arguments += [f"--{name.replace('_', '-')}", *values]
        return arguments


def match_promotion(stage: str) -> Callable[[pd.DataFrame, bool], bool]:
    """Match the restart of a paused trial in `stage`. That trial must load its checkpoint when the run resumes."""
    return lambda trials, was_paused: was_paused and trials["stage"].iloc[-1] == stage


def match_second_confirmation_trial(trials: pd.DataFrame, was_paused: bool) -> bool:
    return (trials["stage"] == "confirm").sum() == 2


RESNET = Fixture(experiment_file="resnet_experiment.py", prediction_input="images/test")
VIT = Fixture(
    experiment_file="vit_experiment.py",
    options={"budget": "1h", "epochs": 3.0, "seeds": 2},
    prediction_input="images/test",
)
VIT_ALL_BLOCKS = replace(VIT, options={"set": {"trainable_blocks": "all"}, "epochs": 3.0, "seeds": 0})
TABULAR = Fixture(
    experiment_file="tabular_experiment.py",
    options={"data": "table.csv", "set": {"target": "price"}, "trials": 6, "seeds": 2, "seed": 1},
    prediction_input="table.csv",
)
PYTORCH = Fixture(
    experiment_file="pytorch_experiment.py",
    options={"data": "table.csv", "trials": 4, "epochs": 3.0, "refine_trials": 6, "refine_epochs": 6.0, "seeds": 2},
    prediction_input="table.csv",
)
FIXTURES = {
    "resnet_finished": RESNET,
    "vit_finished": VIT,
    "vit_interrupted_search": replace(VIT, should_interrupt=match_promotion("search")),
    "vit_interrupted_narrowed": replace(VIT, should_interrupt=match_promotion("refine")),
    "vit_all_blocks_finished": VIT_ALL_BLOCKS,
    "vit_all_blocks_interrupted_search": replace(VIT_ALL_BLOCKS, should_interrupt=match_promotion("search")),
    "tabular_finished": TABULAR,
    "tabular_interrupted_search": replace(TABULAR, should_interrupt=match_promotion("search")),
    "pytorch_finished": PYTORCH,
    "pytorch_interrupted_refine": replace(PYTORCH, should_interrupt=match_promotion("refine")),
    "pytorch_interrupted_confirm": replace(PYTORCH, should_interrupt=match_second_confirmation_trial),
    "loop_finished": Fixture(experiment_file="loop_experiment.py"),
}


class InterruptCallback(tune.Callback):
    """Raises KeyboardInterrupt on the driver, as Ctrl-C does."""

    def __init__(self, should_interrupt: Callable[[pd.DataFrame, bool], bool]) -> None:
        self.should_interrupt = should_interrupt

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        was_paused = "epochs" in trial.last_result
        if self.should_interrupt(raysweep.load(get_run_directory()).trials, was_paused):
            raise KeyboardInterrupt


def get_run_directory() -> Path:
    (run_directory,) = Path("runs").iterdir()
    return run_directory


def run_command(*arguments: object) -> None:
    if exit_code := main(list(map(str, arguments))):
        raise RuntimeError(f"raysweep {arguments} exited with code {exit_code}.")


def write_images(directory: Path) -> None:
    """Write noise images in which each class has a higher mean in one colour channel."""
    generator = np.random.default_rng(0)
    for split, image_count in {"train": 12, "validation": 5, "test": 5}.items():
        for channel, class_name in enumerate(["red", "green", "blue"]):
            (directory / split / class_name).mkdir(parents=True)
            for index in range(image_count):
                pixels = generator.integers(0, 170, (10, 12, 3)) + generator.integers(0, 30, 3)
                pixels[..., channel] += 50
                Image.fromarray(pixels.astype(np.uint8)).save(directory / split / class_name / f"{index}.png")


def write_table(path: Path, row_count: int = 120) -> None:
    """Write a table with numeric columns, a categorical column and missing values."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(row_count, 3)), columns=["width", "height", "age"])
    table["material"] = generator.choice(["oak", "pine", "steel"], row_count)
    noise = generator.normal(size=row_count)
    table["price"] = 20 + 3 * table["width"] - 2 * table["height"] + 2 * (table["material"] == "oak") + noise
    table.loc[::10, "age"] = np.nan
    table.round(3).to_csv(path, index=False)


def write_checkpoint(directory: Path) -> None:
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=8,
        patch_size=2,
        initializer_range=0.2,
    )
    transformers.ViTModel(config).save_pretrained(directory)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(directory)


def write_archive(archive_path: Path, *sources: Path) -> None:
    """Archive the files at or below `sources`, without owners or modification times."""
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(path for source in sources for path in [source, *source.rglob("*")]):
            if path.is_file() and path.name not in EXCLUDED_FILE_NAMES:
                member = tarfile.TarInfo(path.as_posix())
                member.size = path.stat().st_size
                archive.addfile(member, io.BytesIO(path.read_bytes()))


def write_run(fixture: Fixture) -> None:
    if fixture.should_interrupt is None:
        run_command(*fixture.get_arguments())
        return
    experiment = runpy.run_path(fixture.experiment_file)["experiment"]
    with suppress(KeyboardInterrupt):
        raysweep.run(replace(experiment, callbacks=[InterruptCallback(fixture.should_interrupt)]), **fixture.options)
        raise RuntimeError(f"should_interrupt matched no trial of {fixture.experiment_file}.")


def write_expected_outputs(fixture: Fixture, directory: Path) -> None:
    run_directory = get_run_directory()
    directory.mkdir()
    manifest = {
        "arguments": fixture.get_arguments(),
        "run_directory": run_directory.as_posix(),
        "prediction_input": fixture.prediction_input,
    }
    (directory / "manifest.json").write_text(json.dumps(manifest, indent=1))
    (directory / "summary.json").write_text(json.dumps(raysweep.load(run_directory).summary, indent=1))
    for suffix in ("csv", "json", "parquet"):
        run_command("export", run_directory, directory / f"trials.{suffix}")
        run_command("export", run_directory, directory / f"history.{suffix}", "--history")
    if fixture.prediction_input is None or not (run_directory / "model").exists():
        return
    if compute_logits := runpy.run_path(fixture.experiment_file).get("compute_logits"):
        predictions = compute_logits(run_directory / "model", fixture.prediction_input)
    else:
        predictions = raysweep.predict(run_directory, fixture.prediction_input)
    predictions.to_csv(directory / "predictions.csv", index=False)


def write_fixtures(output_directory: Path) -> None:
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        for path in EXPERIMENTS_DIRECTORY.glob("*.py"):
            shutil.copy(path, path.name)
        write_images(Path("images"))
        write_table(Path("table.csv"))
        write_checkpoint(Path("checkpoint"))
        write_archive(output_directory / "inputs.tar.xz", *Path().iterdir())
        os.environ["RAYSWEEP_CACHE"] = str(Path("cache").absolute())
        # With one worker the trial order is deterministic, so an interrupted run is a prefix of the finished one.
        with ray_session(cpus=1, gpus=0):
            for name, fixture in FIXTURES.items():
                write_run(fixture)
                write_expected_outputs(fixture, Path("expected"))
                write_archive(output_directory / f"{name}.tar.xz", Path("runs"), Path("expected"))
                shutil.rmtree("runs")
                shutil.rmtree("expected")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path, help="a directory that does not exist yet")
    write_fixtures(parser.parse_args().output_directory.absolute())
