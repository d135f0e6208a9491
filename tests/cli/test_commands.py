import os
import socket
import subprocess
import sys

import pytest

from raysweep.cli import main


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "module", ["raysweep", "raysweep.experiments.vit_snacks", "raysweep.experiments.transformer_diabetes"]
)
def test_help_imports_no_heavy_library(module):
    result = run_python("-X", "importtime", "-m", module, "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: raysweep")
    assert "raysweep.cli" in imported
    assert not imported & {"torch", "ray", "numpy", "pandas", "transformers"}


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "training.trial_runner training.profiling tasks.image.loaded tasks.resnet.loaded tasks.torch.loaded "
            "inference.predictor",
            "ray",
        ),
        ("report.run report.dataframes report.html report.verdict search.stage", "ray torch"),
    ],
)
def test_lower_layers_do_not_import_ray_or_torch_transitively(modules, absent):
    imports = "; ".join(f"import raysweep.{module}" for module in modules.split())
    result = run_python(
        "-c", f"import sys; {imports}; print([name for name in {absent.split()} if name in sys.modules])"
    )
    assert result.stdout.strip() == "[]", result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run vit_snack", "Did you mean 'vit_snacks'?"),
        ("run vit", "Give --data"),
        ("run vit --data no/such/directory", "No such directory"),
        ("run vit --set learning_rate=fast", "learning_rate must be a number"),
        ("run missing.py", "No such file: missing.py"),
        ("export nowhere table.csv", "not a raysweep run"),
        ("predict nowhere image.jpg", "no exported model"),
        ("predict nowhere image.jpg --out labels.xlsx", "the extension must be .csv"),
    ],
)
def test_invalid_input_prints_a_one_line_error(arguments, message, capsys):
    assert main(arguments.split()) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1


def test_a_misspelled_option_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit):
        main(["run", "vit", "--trails", "3"])
    assert "did you mean --trials?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ny = x / 0\n", "mine.py:2: y = x / 0"),
        ("x = (\n", "line 1"),
        ("x = 1\n", "must define exactly one experiment: experiment ="),
    ],
)
def test_an_error_in_an_experiment_file_shows_its_location(source, message, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(source)
    assert main(["run", str(tmp_path / "mine.py")]) == 1
    assert message in capsys.readouterr().err


def test_an_unreachable_hub_names_the_data_option(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
        }
        result = run_python("-m", "raysweep.experiments.vit_snacks", env=environment, cwd=tmp_path)
    assert result.returncode == 1
    assert "Hugging Face Hub" in result.stderr
    assert "--data" in result.stderr
