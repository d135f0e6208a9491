"""Sweeps on real clusters: submitted as jobs, joined directly, and autoscaling."""

import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import yaml
from loopback_cluster import Cluster, start_s3_server

import raysweep
from raysweep import SweepError
from raysweep.cli import main
from raysweep.cluster.submit import copy_job_code
from raysweep.config.requirements import Requirements, get_requirements
from raysweep.storage.store import Store

CLUSTER_CONFIG_DIRECTORY = Path(__file__).parents[2] / "scripts" / "cluster"
# A path that names a different directory in each process, like an unshared directory on several machines.
UNSHARED_PATH = "/proc/self/cwd"
needs_proc = pytest.mark.skipif(not Path(UNSHARED_PATH).exists(), reason="needs Linux's /proc")

VIT_FILE = """
from dataclasses import replace
from settings import SPACE
from raysweep.experiments.vit import experiment

experiment = replace(experiment, space=SPACE)
"""
SETTINGS_FILE = """
from raysweep import ViTConfig, loguniform

SPACE = ViTConfig(learning_rate=loguniform(1e-4, 1e-2))
"""
LOOP_FILE = """
import os, time
from dataclasses import dataclass
from pathlib import Path
from raysweep import Experiment, LoopTask, uniform

@dataclass(frozen=True)
class Config:
    x: float = 0.5

def train(config, trial):
    "Blocks until two trials are running."
    Path(trial.data, f"{config.x}.started").touch()
    while len(list(Path(trial.data).glob("*.started"))) < 2:
        time.sleep(0.1)
    trial.report(loss=config.x, gpus_hidden=os.environ.get("CUDA_VISIBLE_DEVICES") == "")

task = LoopTask(train=train, metric="loss", mode="min")
experiment = Experiment(task=task, space=Config(x=uniform(0, 1)), trials=2, epochs=1, seeds=0, prune=False)
"""


@pytest.fixture(scope="class")
def s3():
    with start_s3_server("sweeps") as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables


@pytest.fixture(scope="class")
def cluster(s3):
    with Cluster(**s3) as cluster:
        cluster.start_head(include_dashboard=True, no_monitor=True)
        cluster.start_worker("one")
        cluster.start_worker("two")
        yield cluster


@pytest.fixture(scope="class")
def submitted(cluster, shapes, tiny_vit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "sweep.py").write_text(VIT_FILE)
    (directory / "settings.py").write_text(SETTINGS_FILE)
    shutil.copytree(shapes, directory / "photos")
    options = ["--data", "photos", "--trials", 6, "--epochs", 1, "--seeds", 0, "--seed", 7, "--searcher", "random"]
    settings = ["--set", f"checkpoint={tiny_vit}", "trainable_blocks=1"]
    target_arguments = ["--address", cluster.dashboard, "--out", "s3://sweeps/first"]
    result = cluster.run_raysweep("submit", "sweep.py", *target_arguments, *options, *settings, cwd=directory)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def get_error_line(result):
    """Assert that the command failed with a one-line error, and return that line."""
    assert result.returncode == 1, result.stdout + result.stderr
    assert "Traceback" not in result.stdout + result.stderr
    (line,) = (result.stderr or result.stdout.splitlines()[-1]).splitlines()
    return line


class TestHeadWithTwoWorkers:
    def test_raysweep_is_not_installed_on_cluster(self, cluster):
        command = [cluster.python, "-c", "import raysweep"]
        result = subprocess.run(command, env=cluster.environment, cwd=cluster.directory, capture_output=True, text=True)
        assert "No module named 'raysweep'" in result.stderr

    def test_submitted_sweep_receives_options_and_runs_on_both_workers(self, submitted):
        run = raysweep.load("s3://sweeps/first")
        assert (len(run.records), run.metadata.seed, run.metadata.experiment.searcher) == (6, 7, "random")
        assert list(run.metadata.experiment.space) == ["learning_rate"]
        assert len({segment.node for record in run.records for segment in record.segments}) == 2
        assert not [name for name in run.store.list_names() if name.startswith(".")]

    def test_output_has_job_log_and_job_commands(self, cluster, submitted):
        assert "Winner: trial" in submitted.stdout
        assert re.search(f"ray job stop --address {cluster.dashboard} raysubmit_", submitted.stdout)
        assert submitted.stderr == ""

    def test_each_node_copies_pixels_weights_and_activations_once(self, cluster, submitted):
        head, *workers = (
            {file.name: file.read_bytes() for file in cluster.get_cache_directory(node).glob("*.array")}
            for node in ("head", "one", "two")
        )
        for worker in workers:
            assert len(worker) == 3
            assert worker.items() <= head.items()
        assert not cluster.get_cache_directory("user").exists()

    def test_results_are_read_from_s3(self, submitted, shapes, tmp_path):
        run = raysweep.load("s3://sweeps/first")
        assert main(["export", run.location, str(tmp_path / "trials.csv")]) == 0
        assert pd.read_csv(tmp_path / "trials.csv").accuracy.tolist() == pytest.approx(run.trials.accuracy.tolist())
        run.store.delete_file("report.html")
        assert main(["report", run.location]) == 0
        assert run.store.has_entry("report.html")
        assert len(raysweep.predict(run.location, shapes / "test")) == 24

    def test_credentials_are_not_stored_or_printed(self, cluster, s3, submitted):
        store = Store.from_location("s3://sweeps/first")
        texts = [
            store.read_bytes(name).decode() for name in ("run.json", "summary.json", "report.html", "model/README.md")
        ]
        uploads = (cluster.directory / "head" / "session_latest").glob("runtime_resources/*/*/*.json")
        for text in [submitted.stdout, *texts, *map(Path.read_text, uploads)]:
            assert cluster.token not in text
            assert s3["AWS_SECRET_ACCESS_KEY"] not in text

    def test_wrong_token_gives_one_line_error(self, cluster, tmp_path):
        target_arguments = ["--address", cluster.dashboard, "--out", "run"]
        result = cluster.run_raysweep(
            "submit", "resnet_digits", *target_arguments, cwd=tmp_path, RAY_AUTH_TOKEN="wrong-token"
        )
        assert "rejected this machine's token" in get_error_line(result)
        assert "wrong-token" not in result.stdout + result.stderr
        assert not (tmp_path / "run").exists()

    def test_missing_package_is_reported_with_detach(self, cluster, tmp_path):
        (tmp_path / "lazy.py").write_text("def train():\n    import client_only_package\n")
        target_arguments = ["--address", cluster.dashboard, "--out", "run", "--detach"]
        assert "lacks client_only_package" in get_error_line(
            cluster.run_raysweep("submit", "lazy.py", *target_arguments, cwd=tmp_path)
        )
        assert not (tmp_path / "run").exists()

    @needs_proc
    def test_unshared_data_and_output_directory_are_reported(self, cluster, tmp_path):
        (tmp_path / "photos").mkdir()
        paths = ["--data", f"{UNSHARED_PATH}/photos", "--out", f"{UNSHARED_PATH}/run"]
        error = get_error_line(
            cluster.run_raysweep("submit", "vit", "--address", cluster.dashboard, *paths, cwd=tmp_path)
        )
        assert f"--data {UNSHARED_PATH}/photos exists on this machine but not on the cluster" in error
        assert f"--out {UNSHARED_PATH}/run resolves to a different location on the cluster" in error


@pytest.fixture(scope="class")
def autoscaling_runs(tmp_path_factory):
    """Run three commands on a cluster that starts with no workers, in one process so that torch is imported once."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "loop.py").write_text(LOOP_FILE)
    with Cluster() as cluster:
        cluster.start_autoscaling_head(max_workers=2)
        command = ["run", "loop.py", "--address", cluster.address, "--data", str(directory)]
        extra_arguments = [
            ["--out", "large", "--cpus-per-trial", "2"],
            ["--out", f"{UNSHARED_PATH}/unshared"],
            ["--out", "valid"],
        ]
        script = f"from raysweep.cli import main\nprint([main({command} + extra) for extra in {extra_arguments}])"
        result = cluster.run_user_python("-c", script, cwd=directory)
    assert result.stdout.endswith("[1, 1, 0]\n"), result.stdout + result.stderr
    return directory, result.stdout, result.stderr.splitlines()


@needs_proc
class TestAutoscalingCluster:
    def test_infeasible_request_fails(self, autoscaling_runs):
        _, _, (error, _) = autoscaling_runs
        assert "The autoscaler can add no node for a trial with 2 CPUs" in error

    def test_inaccessible_storage_is_reported_before_training(self, autoscaling_runs):
        directory, _, (_, error) = autoscaling_runs
        assert f"Node 127.0.0.1 cannot access {UNSHARED_PATH}/unshared" in error
        assert not (directory / "unshared").exists()

    def test_sweep_waits_for_first_node_and_scales_up(self, autoscaling_runs):
        directory, output, _ = autoscaling_runs
        assert "a trial with 1 CPU and 0 GPUs yet. Waiting for the autoscaler" in output
        assert "The cluster can now run 2 concurrent trials." in output
        assert raysweep.load(directory / "valid").trials.status.tolist() == ["completed"] * 2

    def test_gpus_are_hidden_from_cpu_trial(self, autoscaling_runs):
        assert raysweep.load(autoscaling_runs[0] / "valid").trials.gpus_hidden.all()


def test_unreachable_address_gives_one_line_error(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        assert main(["submit", "resnet_digits", "--address", address, "--out", str(tmp_path / "run")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"No Ray dashboard responds at {address}" in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("vit --address nowhere", "submit requires an --out"),
        ("vit --address nowhere --out run", "in the form http://HEAD:8265"),
        ("vti --address nowhere --out run", "Did you mean 'vit'?"),
        ("vit --address nowhere --out run --set learning_rate=fast", "learning_rate must be a number"),
    ],
)
def test_invalid_arguments_fail_before_connecting(arguments, message, capsys):
    assert main(["submit", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_credentials_in_uri_are_rejected_and_not_printed():
    with pytest.raises(SweepError, match="must not contain credentials") as error_info:
        Store.from_location("s3://id:secret/secret@sweeps/run?endpoint_override=127.0.0.1:0&region=us-east-1")
    assert "secret" not in str(error_info.value)


def test_upload_has_only_raysweep_and_imported_sibling_modules(tmp_path):
    sources = {
        "sweep.py": "import os, numpy.linalg\nfrom nets import small\ntry:\n    import wandb\nexcept ImportError: pass",
        "nets/small.py": "def build():\n    import helper\n",
        "helper.py": "from timm import create_model\nimport raysweep\n",
    }
    unrelated_names = ["unrelated.py", "nets/weights.pt", "photos/cat/1.jpg", "runs/old/run.json", ".env"]
    for name, text in (sources | dict.fromkeys(unrelated_names, "")).items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    copy_job_code(tmp_path / "project" / "sweep.py", upload := tmp_path / "upload")
    uploaded_names = {file.relative_to(upload).as_posix() for file in upload.rglob("*") if file.is_file()}
    assert {name for name in uploaded_names if not name.startswith("raysweep")} == set(sources)
    assert get_requirements(tmp_path / "project" / "sweep.py").modules == ["numpy", "timm"]


def test_missing_and_outdated_packages_are_distinguished():
    requirements = Requirements(
        packages=["numpy>=1", "pytest>=999", "not-installed>=1"], modules=["json", "not_a_module"]
    )
    assert requirements.find_missing() == [
        f"pytest>=999 (installed: {pytest.__version__})",
        "not-installed>=1",
        "not_a_module",
    ]


def test_launcher_config_matches_ray_schema():
    import jsonschema
    import ray

    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((CLUSTER_CONFIG_DIRECTORY / "launcher-aws.yaml").read_text()), schema)


def test_launcher_config_overrides_defaults_that_cannot_start_gpu_workers():
    config = yaml.safe_load((CLUSTER_CONFIG_DIRECTORY / "launcher-aws.yaml").read_text())
    for node_type in config["available_node_types"].values():
        assert {"ImageId", "IamInstanceProfile"} <= node_type["node_config"].keys()
    dockerfile = (CLUSTER_CONFIG_DIRECTORY / "Dockerfile").read_text()
    assert "ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility" in dockerfile
