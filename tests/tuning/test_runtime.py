"""The private Ray instance. Each test runs in a subprocess, because pytest's process may already be connected."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from raysweep.tuning.processes import measure_worker_memory_bytes

CHECK_SCRIPT = Path(__file__).parents[2] / "scripts" / "check_private.py"
PRELUDE = """
import os, signal, subprocess, sys, time
import psutil, pytest, ray
from raysweep.config.errors import SweepError
from raysweep.tuning.runtime import ray_session
"""


def build_python_command(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def run_code(code, cwd=None, **variables):
    """Run `code` in a subprocess, and assert that it succeeds without output."""
    result = subprocess.run(
        build_python_command(code), cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=180
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, ""), result.stdout + result.stderr


@pytest.fixture(scope="module")
def run_check():
    probe = "unshare --net --pid --fork --mount-proc sh -c 'ip link add type veth && ss && strace true'"
    result = subprocess.run(probe, shell=True, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"needs root, unshare, strace and iproute2: {result.stderr.strip()}")
    return lambda *command: subprocess.run(
        [sys.executable, CHECK_SCRIPT, *command], capture_output=True, text=True, timeout=300
    )


def test_session_uses_only_loopback(run_check):
    result = run_check()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traced 0 calls" not in result.stdout


def test_session_without_runtime_environments_uses_only_loopback(run_check):
    code = """
        with ray_session(cpus=1, allows_runtime_env=False):
            assert ray.get(ray.remote(lambda: 1).remote()) == 1
            children = psutil.Process().children(recursive=True)
            assert not [child for child in children if "".join(child.cmdline()[:3]).endswith("agent/main.py")]
        """
    result = run_check(*build_python_command(code))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traced 0 calls" not in result.stdout


def test_workers_start_before_torch_is_imported_and_join_the_pool(tmp_path):
    run_code(
        """
        from contextlib import ExitStack
        from raysweep.config.options import Options
        from raysweep.experiments.resnet_digits import experiment
        from raysweep.tuning.early_start import start_early_workers
        from raysweep.tuning.processes import measure_worker_memory_bytes

        options = Options(max_concurrent_trials=1, gpus_per_trial=0)
        with ExitStack() as stack:
            early_workers = start_early_workers(stack, experiment, options)
            assert len(early_workers) == 1
            assert not {"torch", "ray.tune", "pandas"} & set(sys.modules)

            from raysweep.storage.store import Store
            from raysweep.tuning.resources import create_worker_pool

            config = experiment.search_space.build_config(experiment.default_values)
            task = experiment.task.load(experiment.data, defaults=config, seed=0, progress=lambda *_, **__: None)
            store = Store.from_location("run")
            with create_worker_pool(experiment, task, options, store, lambda _: None, early_workers) as pool:
                def profile_config(config, device):
                    (cost,) = task.profile_configs(experiment.objective, [config], device)
                    return cost.epoch_seconds > 0, "torch._dynamo" in sys.modules

                assert list(pool.map_items(profile_config, [config], [])) == [(True, False)]
                assert pool.worker_group.idle_workers == list(early_workers)
                assert measure_worker_memory_bytes() > 2**26
        """,
        cwd=tmp_path,
    )


@pytest.mark.parametrize(("title", "is_counted"), [("ray::SweepWorker.__init__", True), ("ray::UserActor", False)])
def test_only_the_memory_of_sweep_workers_counts_as_available(title, is_counted):
    with subprocess.Popen([title], executable="cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(b"x")
        assert child.stdout.read(1) == b"x"
        assert (measure_worker_memory_bytes() > 0) == is_counted


def test_check_script_detects_each_kind_of_leak(run_check):
    leaking_code = """
        import contextlib, socket, subprocess
        server = socket.create_server(("192.0.2.1", 4001))
        socket.create_connection(server.getsockname())
        udp_socket = socket.socket(type=socket.SOCK_DGRAM)
        udp_socket.bind(("0.0.0.0", 4002))
        udp_socket.sendto(b"hello", ("192.0.2.1", 4002))
        resolver = socket.socket(type=socket.SOCK_DGRAM)
        resolver.bind(("127.0.0.1", 53))
        with contextlib.suppress(socket.gaierror):
            socket.gethostbyname("canary.invalid.")
        subprocess.Popen(["sleep", "60"])
    """
    result = run_check(sys.executable, "-c", textwrap.dedent(leaking_code))
    assert result.returncode == 1
    assert "The command exited with 0." in result.stdout, result.stderr
    assert result.stdout.splitlines()[-5:] == [
        "Listeners beyond loopback: 0.0.0.0:4002, 192.0.2.1:4001",
        "Connections beyond loopback: 192.0.2.1:4001, 192.0.2.1:4002",
        "DNS lookups: 127.0.0.1:53",
        "Orphaned processes: sleep",
        "FAIL",
    ]


def test_session_ignores_cluster_variables_and_restores_process_state(tmp_path):
    cwd, long_tmpdir = tmp_path / "with a space", tmp_path / ("long" * 30)
    cwd.mkdir()
    long_tmpdir.mkdir()
    code = """
        from ray._private.authentication.authentication_utils import is_token_auth_enabled

        def get_process_state():
            return dict(os.environ), signal.getsignal(signal.SIGTERM), is_token_auth_enabled()

        @ray.remote
        def inspect_worker():
            return os.getpid(), os.getcwd(), dict(os.environ)

        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: None)
        initial_state = get_process_state()
        with ray_session(cpus=1, gpus=2):
            directory = ray._private.worker._global_node.get_session_dir_path()
            with ray_session(cpus=5):
                assert ray.cluster_resources()["CPU"] == 1
            assert ray.cluster_resources()["GPU"] == 2
            pid, cwd, environment = ray.get(inspect_worker.remote())
            assert (cwd, environment["HOME"]) == (os.getcwd(), os.environ["HOME"])
            assert environment["RAYSWEEP_CACHE"] == "custom-cache"
            assert (environment["OMP_NUM_THREADS"], os.environ["OMP_NUM_THREADS"]) == ("1", "7")
            assert environment["CUDA_VISIBLE_DEVICES"] == ""
            assert environment["MALLOC_MMAP_THRESHOLD_"] == environment["MALLOC_TRIM_THRESHOLD_"] == str(2**30)
            with pytest.raises(KeyboardInterrupt):
                os.killpg(os.getpid(), signal.SIGINT)  # Ctrl-C, which Ray's processes must survive
                time.sleep(30)
            time.sleep(1.5)
            assert ray.get(inspect_worker.remote())[0] == pid
            get_blocked_signals = ray.remote(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, []))
            assert ray.get(get_blocked_signals.remote()) <= {signal.SIGINT}
            os.killpg(os.getpid(), signal.SIGTERM)
            time.sleep(1.5)
            assert [node["Alive"] for node in ray.nodes()] == [True]
            ray.get(inspect_worker.remote())
        assert get_process_state() == initial_state and not os.path.exists(directory)
        assert not psutil.Process().children()

        with pytest.raises(KeyboardInterrupt), ray_session(cpus=1):
            with pytest.raises(ray.exceptions.WorkerCrashedError):
                ray.get(ray.remote(max_retries=0)(lambda: os._exit(1)).remote())
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(30)
        assert get_process_state() == initial_state and not ray.is_initialized() and not psutil.Process().children()
    """
    with socket.create_server(("127.0.0.1", 0)) as mock_server:
        address = f"127.0.0.1:{mock_server.getsockname()[1]}"
        run_code(
            code,
            cwd,
            RAY_ADDRESS=address,
            RAY_REDIS_ADDRESS=address,
            RAY_AUTH_MODE="disabled",
            CUDA_VISIBLE_DEVICES="0,1",
            OMP_NUM_THREADS="7",
            RAYSWEEP_CACHE="custom-cache",
            TMPDIR=str(long_tmpdir),
        )
        mock_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock_server.accept()


def test_workers_use_driver_import_path_and_interpreter_path_with_spaces(tmp_path, monkeypatch):
    (tmp_path / "it's a (new) venv").symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "it's a (new) venv/bin/python"))
    (tmp_path / "sibling.py").write_text("import sys; python = sys.executable")
    code = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        with ray_session(cpus=1):
            with_runtime_env = ray.remote(runtime_env=dict(env_vars=dict(ANY="1")))
            inspect_worker = with_runtime_env(lambda: __import__("sibling").python)
            assert "(new) venv" in ray.get(inspect_worker.remote(), timeout=120)
    """
    run_code(code)


@pytest.fixture
def driver():
    """Yield a driver process that is running a long task, and its Ray instance's address, token and directory."""
    code = """
        with ray_session(cpus=1):
            def sleep_after_yield():
                yield
                time.sleep(300)

            task = ray.remote(sleep_after_yield).remote()
            next(task)
            node = ray._private.worker._global_node
            print(node.gcs_address, os.environ["RAY_AUTH_TOKEN"], node.temp_dir, sep="\\n", flush=True)
            time.sleep(300)
    """
    environment = os.environ | {"RAY_AUTH_MODE": "disabled"}
    with subprocess.Popen(build_python_command(code), stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process, *(process.stdout.readline().strip() for _ in range(3))
        finally:
            process.terminate()


def test_joining_requires_token(driver):
    _, address, token, _ = driver
    connect_code = f"""
        with pytest.raises(ray.exceptions.AuthenticationError):
            ray._raylet.GcsClient(address={address!r}).internal_kv_get(b"key", None)
    """
    for variables in ({"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"}):
        result = subprocess.run(
            build_python_command(connect_code), env=os.environ | variables, capture_output=True, timeout=120
        )
        assert result.returncode == 0, result.stderr
    join_code = f"""
        for _ in range(2):
            with ray_session({address!r}):
                assert ray.cluster_resources()["CPU"] == 1
            assert not ray.is_initialized()
    """
    run_code(join_code, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


def test_sigkill_leaves_no_process_or_directory(driver):
    process, _, _, directory = driver
    child_pids = {child.pid for child in psutil.Process(process.pid).children(recursive=True)}
    assert child_pids and Path(directory).exists()
    process.send_signal(signal.SIGKILL)

    def list_surviving_processes():
        processes = psutil.process_iter(["status"])
        return [p for p in processes if p.pid in child_pids and p.info["status"] != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + 30
    while list_surviving_processes() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not list_surviving_processes()
    assert not Path(directory).parent.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a parent-death signal")
def test_workers_have_parent_death_signal():
    run_code("""
        import ctypes

        def get_death_signal():
            ctypes.CDLL(None).prctl(2, ctypes.byref(number := ctypes.c_int()))  # PR_GET_PDEATHSIG
            return number.value

        with ray_session(cpus=1):
            assert ray.get(ray.remote(get_death_signal).remote()) == signal.SIGKILL
    """)


def test_workers_have_own_environment_and_exit_with_their_children():
    code = """
        class Worker:
            def get_identity(self):
                return os.getpid(), os.environ["WORKER_NAME"]

            def get_thread_counts(self):
                import numpy, threadpoolctl
                return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

            def start_child(self):
                return subprocess.Popen(["sleep", "300"]).pid

        def start_worker(name):
            return ray.remote(num_cpus=0, runtime_env={"env_vars": {"WORKER_NAME": name}})(Worker).remote()

        def wait_for_exit(pid):
            for _ in range(300):
                if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                    return True
                time.sleep(0.1)

        with ray_session(cpus=1):
            first, second = start_worker("a"), start_worker("b")
            first_pid, first_name = ray.get(first.get_identity.remote())
            second_pid, second_name = ray.get(second.get_identity.remote())
            assert (first_name, second_name) == ("a", "b")
            assert ray.get(first.get_thread_counts.remote()) == {1}
            assert psutil.Process(first_pid).name().startswith("ray::")
            ray.kill(first)
            assert wait_for_exit(first_pid) and ray.get(second.get_identity.remote())[0] == second_pid
            child_pid = ray.get(second.start_child.remote())
        assert wait_for_exit(second_pid)
        assert wait_for_exit(child_pid)
        assert not psutil.Process().children(), psutil.Process().children()
    """
    run_code(code, CUDA_VISIBLE_DEVICES="", PYTHONNOUSERSITE="1")


def test_startup_failures_raise_one_line_and_clean_up():
    run_code("""
        import socket
        from unittest.mock import patch

        def assert_session_fails(message, *address, **resources):
            initial_state = dict(os.environ)
            with pytest.raises(SweepError, match=message) as error_info, ray_session(*address, **resources):
                pass
            assert "\\n" not in str(error_info.value)
            assert os.environ == initial_state and not psutil.Process().children()

        with socket.socket() as closed_socket:
            closed_socket.bind(("127.0.0.1", 0))
            assert_session_fails("Cannot join.*refused", f"127.0.0.1:{closed_socket.getsockname()[1]}")
        # Prevents any process from starting even if the guard fails.
        with patch("ray._private.services.start_ray_process", side_effect=AssertionError):
            with patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
                assert_session_fails("names no running cluster", "local")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        assert_session_fails("failed to start.*CUDA_VISIBLE_DEVICES", gpus=2)

        def start_unknown_process(node):
            ray._private.services.start_ray_process(["true"], "newservice", fate_share=False)

        with patch("ray._private.node.Node.start_ray_processes", start_unknown_process):
            assert_session_fails("does not support Ray .*: it starts a newservice process")
        del ray._private.node.Node.start_api_server
        assert_session_fails("does not support Ray .*: it has no .*start_api_server")
    """)


def test_arguments_of_with_parameters_outlive_a_session():
    run_code("""
        from ray import tune
        from raysweep.config.ray_tune import unwrap_trainable

        trainable = tune.with_parameters(lambda config, data: data, data=[1, 2])
        for _ in range(2):
            with ray_session(cpus=1):
                assert unwrap_trainable(trainable)({}) == [1, 2]
            assert unwrap_trainable(trainable)({}) == [1, 2]
    """)
