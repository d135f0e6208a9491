"""Check that a command listens and connects only on loopback and leaves no process running.

The command runs under strace, with an empty home directory and no RAY_* variables, in new namespaces whose
network has a non-loopback interface and a default route with no peer. Requires Linux, root, unshare,
strace and iproute2. Exits with 1 on any finding, or if the command fails.
"""

import argparse
import ipaddress
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

REQUIRED_TOOLS = ("unshare", "strace", "ip", "ss", "mount")
UNSHARE_COMMAND = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
NETWORK_COMMANDS = (
    "link set lo up",
    "link add external type veth peer name unrouted",
    "address add 192.0.2.1/24 dev external",
    "link set unrouted up",
    "link set external up",
    "route add default via 192.0.2.254 dev external",
)
# With these files, every lookup that /etc/hosts cannot resolve goes to port 53, not to a daemon's Unix socket.
RESOLVER_FILES = {
    "resolv.conf": "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}
SYSCALL_PATTERN = re.compile(r"\d+ +(\w+)\(")
ENDPOINT_PATTERN = re.compile(r'sin6?_port=htons\((\d+)\)[^}]*?(?:inet_addr\(|AF_INET6, )"([^"]+)"')

DEFAULT_SCRIPT = """
import os
import tempfile

import ray
from ray import tune

from raysweep.tuning.runtime import ray_session

class Counter:
    def get_one(self):
        return 1

os.environ["RAY_AIR_NEW_OUTPUT"] = "0"
with ray_session(cpus=1), tempfile.TemporaryDirectory() as directory:
    assert ray.get(ray.remote(lambda: 1).remote()) == 1
    counter = ray.remote(num_cpus=0)(Counter).remote()
    assert ray.get(counter.get_one.remote()) == 1
    run_config = tune.RunConfig(storage_path=directory, verbose=0)
    results = tune.Tuner(lambda config: {"score": 1}, run_config=run_config).fit()
    assert results[0].metrics["score"] == 1
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="default: a task, an actor and a Tuner")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    command = args.command or [sys.executable, "-c", DEFAULT_SCRIPT]
    if args.inside:
        configure_isolated_network(args.inside)
        return check_command(command, args.inside)
    if missing := [tool for tool in REQUIRED_TOOLS if not shutil.which(tool)]:
        parser.error(f"install {', '.join(missing)} first")
    with tempfile.TemporaryDirectory() as directory:
        return subprocess.call([*UNSHARE_COMMAND, sys.executable, __file__, "--inside", directory, *command])


def configure_isolated_network(directory: Path) -> None:
    if os.getpid() != 1:
        sys.exit("--inside changes the network and mounts, so it runs only in the check's own namespaces.")
    for step in NETWORK_COMMANDS:
        subprocess.run(["ip", *step.split()], check=True)
    for name, text in RESOLVER_FILES.items():
        (directory / name).write_text(text)
        if Path("/etc", name).exists():
            subprocess.run(["mount", "--bind", directory / name, f"/etc/{name}"], check=True)
    if Path("/run/nscd").exists():
        subprocess.run(["mount", "-t", "tmpfs", "none", "/run/nscd"], check=True)


def check_command(command: list[str], directory: Path) -> int:
    home, trace = directory / "home", directory / "trace"
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # -D makes the command a direct child, so that its exit is visible even if its descendants keep running.
    strace = ["strace", "-D", "-f", "-q", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg"]
    process = subprocess.Popen([*strace, "-o", trace, *command], env=environment | {"HOME": str(home)})
    # The trace has every explicit bind. Polling adds the sockets that the kernel bound implicitly.
    listeners: set[tuple[str, int]] = set()
    while process.poll() is None:
        listeners |= list_listeners()
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    orphan_names = kill_orphan_processes()

    calls = parse_endpoints(trace.read_text())
    listeners |= {(host, port) for call, host, port in calls if call == "bind"}
    destinations = {(host, port) for call, host, port in calls if call != "bind"}
    findings = {
        "Listeners beyond loopback": format_external_addresses(listeners),
        "Connections beyond loopback": format_external_addresses(destinations),
        "DNS lookups": [f"{host}:{port}" for host, port in sorted(destinations) if port == 53],
        "Orphaned processes": orphan_names,
    }
    print(f"The command exited with {process.returncode}.")
    print(f"Traced {len(calls)} calls: {len(listeners)} addresses bound, {len(destinations)} contacted.")
    for title, items in findings.items():
        print(f"{title}: {', '.join(items) or 'none'}")
    has_failed = process.returncode != 0 or any(findings.values())
    print("FAIL" if has_failed else "PASS")
    return int(has_failed)


def list_listeners() -> set[tuple[str, int]]:
    """Return the TCP and UDP addresses that are currently bound."""
    table = subprocess.check_output(["ss", "--no-header", "-lntu"], text=True)
    addresses = (row.split()[4].rpartition(":") for row in table.splitlines())
    return {(host.split("%")[0].strip("[]").replace("*", "::"), int(port)) for host, _, port in addresses}


def kill_orphan_processes() -> list[str]:
    """Kill the processes left in the PID namespace, wait for strace to exit, and return their names."""
    orphan_names = []
    for process in list_running_processes():
        with suppress(psutil.NoSuchProcess):
            if (name := process.name()) != "strace":
                orphan_names.append(name)
                process.kill()
    deadline = time.monotonic() + 10
    while list_running_processes() and time.monotonic() < deadline:
        time.sleep(0.05)
    return orphan_names


def list_running_processes() -> list[psutil.Process]:
    descendants = (process for process in psutil.process_iter(["status"]) if process.pid != os.getpid())
    return [process for process in descendants if process.info["status"] != psutil.STATUS_ZOMBIE]


def parse_endpoints(trace: str) -> list[tuple[str, str, int]]:
    """Return the (system call, host, port) of every Internet address in strace's output."""
    endpoints = []
    for line in trace.splitlines():
        # strace prints sendmmsg's addresses when it returns, which may be on a line without the call's name.
        call = match[1] if (match := SYSCALL_PATTERN.match(line)) else "sendmmsg"
        endpoints += [(call, host, int(port)) for port, host in ENDPOINT_PATTERN.findall(line)]
    return endpoints


def format_external_addresses(addresses: set[tuple[str, int]]) -> list[str]:
    return [
        f"{host}:{port}"
        for host, port in sorted(addresses)
        if not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    ]


if __name__ == "__main__":
    sys.exit(main())
