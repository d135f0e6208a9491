"""Real Ray clusters and an S3 server on loopback. None of them queries a cloud metadata address."""

import json
import os
import secrets
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
import venv
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path

import psutil

# `ray start` refuses to join a head while Ray is bound to loopback, so this script uses its Node class directly.
NODE_SCRIPT = """
import json, sys
from ray._private import node, parameter, utils

settings = json.loads(sys.argv[1])
is_head = "gcs_address" not in settings
ray_node = node.Node(parameter.RayParams(**settings), head=is_head, shutdown_at_exit=True, spawn_reaper=True)
if is_head:
    utils.write_ray_address(ray_node.gcs_address, settings["temp_dir"])
print("up", flush=True)
sys.stdin.read()
"""
FAKE_HEAD_ID = "f" * 51 + "00000"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def start_process_tree(command, **options):
    process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, **options)
    with process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(process.pid)
                for tree_process in [root, *root.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        tree_process.kill()


@contextmanager
def start_s3_server(bucket):
    """Yield the environment variables that point S3 clients at the server."""
    port = find_free_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test-key-id",
        "AWS_SECRET_ACCESS_KEY": "test-secret-key",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with start_process_tree(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        create_request = urllib.request.Request(f"http://127.0.0.1:{port}/{bucket}", method="PUT")
        while True:
            assert server.poll() is None, "The S3 server failed to start."
            with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(create_request):
                break
            time.sleep(0.2)
        yield variables


class Cluster(ExitStack):
    """The nodes' interpreter has every installed package except raysweep, and each node has its own cache."""

    def __init__(self, **variables):
        super().__init__()
        # The path must be short, because it contains Ray's Unix sockets.
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        self.token, self.port, self.dashboard_port = secrets.token_hex(16), find_free_port(), find_free_port()
        self.address, self.dashboard = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.dashboard_port}"
        # Ray queries the cloud metadata addresses unless this file exists.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        # Python ignores the .pth files in a directory that a .pth file adds, and one of those installs raysweep.
        venv.create(self.directory / "venv", symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.directory / "venv"}))
        (packages / "dependencies.pth").write_text(str(metadata.distribution("ray").locate_file("")))
        self.python = self.directory / "venv" / "bin" / "python"
        self.environment = {
            "PATH": f"{self.python.parent}{os.pathsep}{os.defpath}",
            "HOME": str(self.directory),
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_AUTO_CONNECT": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            **variables,
        }

    def start_head(self, variables=(), **settings):
        system_config = {"enable_metrics_collection": False, "worker_niceness": 0}
        ports = {"gcs_server_port": self.port, "dashboard_port": self.dashboard_port}
        self._start_node("head", dict(variables), num_cpus=0, _system_config=system_config, **ports, **settings)

    def start_worker(self, name):
        self._start_node(name, {}, num_cpus=1, gcs_address=self.address)

    def start_autoscaling_head(self, *, max_workers):
        """Start Ray's autoscaler with the provider that runs each node as local processes."""
        worker = {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}, "max_workers": max_workers}
        config = {
            "cluster_name": "test",
            "max_workers": max_workers,
            "provider": {
                "type": "external",  # Its built-in type name requires a file that Ray's wheel omits.
                "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
                "gcs_address": self.address,
                "head_node_id": FAKE_HEAD_ID,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": worker,
            },
            "head_node_type": "ray.head.default",
            "idle_timeout_minutes": 60,
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")},
            **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
        }
        (self.directory / "autoscaling.yaml").write_text(json.dumps(config))
        variables = {
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_ID,
            "RAY_FAKE_CLUSTER": "1",
            "RAY_NODE_TYPE_NAME": "ray.head.default",
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_ID,
            "RAY_TMPDIR": str(self.directory),
            "RAY_enable_autoscaler_v2": "1",
        }
        self.start_head(variables, include_dashboard=False, autoscaling_config=str(self.directory / "autoscaling.yaml"))

    def get_cache_directory(self, name):
        return self.directory / f"cache-{name}"

    def run_raysweep(self, *arguments, cwd, **variables):
        return self.run_user_python("-m", "raysweep", *arguments, cwd=cwd, **variables)

    def run_user_python(self, *arguments, cwd, **variables):
        """Run Python as a user of this cluster, who has raysweep installed."""
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=self.environment | {"RAYSWEEP_CACHE": str(self.get_cache_directory("user"))} | variables,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=400,
        )

    def _start_node(self, name, variables, **settings):
        settings |= {
            "node_ip_address": "127.0.0.1",
            "temp_dir": str(self.directory / name),  # If shared, nodes overwrite each other's unpacked uploads.
            "object_store_memory": 10**8,
            "dashboard_agent_listen_port": find_free_port(),
            "include_log_monitor": False,
        }
        environment = self.environment | {"RAYSWEEP_CACHE": str(self.get_cache_directory(name))} | variables
        command = [self.python, "-c", NODE_SCRIPT, json.dumps(settings)]
        node = self.enter_context(
            start_process_tree(command, env=environment, cwd=self.directory, stdout=subprocess.PIPE)
        )
        assert "up\n" in node.stdout, "A node failed to start."
