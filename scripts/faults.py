"""Run real sweeps, inject faults at random times, and check that each sweep still finishes correctly.

    python scripts/faults.py --seed 0 --faults 50 [--cluster]

The seed determines the faults and their target stages. The exact time of each also depends on scheduling.
Everything runs in new network, PID and mount namespaces, which needs Linux, root, unshare and iproute2.
"""

import argparse
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from fault_machine import (
    UNSHARE_COMMAND,
    TwoNodeCluster,
    configure_namespace,
    create_small_disk,
    fill_disk,
    list_processes,
    list_workers,
    signal_processes,
    start_cluster,
    wait_until,
)

if TYPE_CHECKING:
    from fault_checks import RunMonitor

FAULTS_PER_SWEEP = 25
SURPLUS_FAULTS = 2
TIMEOUT_SECONDS = 300
EXIT_TIMEOUT_SECONDS = 30
"""The time between SIGTERM and SIGKILL under Slurm and Kubernetes."""
STALL_SECONDS = 4
TRIAL_COUNTS = {"search": 12, "refine": 5, "confirm": 4}
"""The confirmation has more trials if it retrains a second finalist, or if the best trial is from the refine stage."""
STAGE_WEIGHTS = {"start": 1, "search": 4, "refine": 3, "confirm": 3, "export": 1}
"""The relative frequency with which a fault targets each stage, in pipeline order."""
STAGES = list(STAGE_WEIGHTS)
SIGNAL_FAULTS = {
    "SIGKILL": ("driver", [signal.SIGKILL]),
    "signal to the driver": ("driver", [signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGXCPU]),
    "Ctrl-C": ("group", [signal.SIGINT]),
    "SIGTERM to the group": ("group", [signal.SIGTERM]),
    "SIGHUP to the group": ("group", [signal.SIGHUP]),
    "signal to every process": ("tree", [signal.SIGTERM, signal.SIGUSR2]),
}
"""The recipients of each kind of signal fault, and the signals that it selects from."""
FATAL_FAULTS = [*SIGNAL_FAULTS, "disk full"]
"""The kinds of fault that terminate the driver. Restarting it takes most of the script's time."""
NONFATAL_FAULTS = ["worker killed", "record truncated", "trial hung"]


@dataclass(frozen=True, kw_only=True)
class Fault:
    kind: str
    stage: str
    trial_count: int
    """The number of the stage's trials that must exist before `delay_seconds` starts."""
    delay_seconds: float

    @property
    def position(self) -> tuple[int, int]:
        return STAGES.index(self.stage), self.trial_count


def sample_faults(generator: random.Random, count: int, *, on_cluster: bool) -> list[Fault]:
    """Return one fault of each kind, as far as `count` allows, and nonfatal ones for the remainder."""
    nonfatal_kinds = [*NONFATAL_FAULTS, *["node lost"] * on_cluster]
    kinds = [*FATAL_FAULTS, *nonfatal_kinds]
    faults = []
    for kind in (generator.sample(kinds, len(kinds)) + nonfatal_kinds * count)[:count]:
        # The start and export stages may have no worker to kill.
        stages = [stage for stage in STAGES if kind in FATAL_FAULTS or stage in TRIAL_COUNTS]
        (stage,) = generator.choices(stages, [STAGE_WEIGHTS[stage] for stage in stages])
        trial_count, max_delay = (generator.randint(1, TRIAL_COUNTS[stage]), 0.4) if stage in TRIAL_COUNTS else (0, 2.0)
        delay_seconds = generator.uniform(0, max_delay)
        faults.append(Fault(kind=kind, stage=stage, trial_count=trial_count, delay_seconds=delay_seconds))
    return sorted(faults, key=lambda fault: fault.position)


class FaultInjector:
    """Runs `command` on one run directory, and restarts it after each fatal fault."""

    def __init__(
        self,
        monitor: "RunMonitor",
        command: list[str],
        environment: dict[str, str],
        cluster: TwoNodeCluster | None,
        generator: random.Random,
    ) -> None:
        self.environment = environment | {
            "TMPDIR": str(monitor.directory.parent),
            "TINY_START_LOG": str(monitor.start_log),
            "RAYSWEEP_STALL_SECONDS": str(STALL_SECONDS),
        }
        self.monitor, self.command, self.cluster, self.generator = monitor, command, cluster, generator
        self.disk, self.output_file = monitor.directory.parent, monitor.start_log.with_name("output")
        self.truncated_names: set[str] = set()
        self.workers = list_workers()
        self._start_driver()

    def inject_fault(self, fault: Fault) -> str | None:
        """Return the stage in which `fault` was injected, or None if the driver exited first."""
        lock_file, due_time = self.monitor.directory / ".lock", time.monotonic()
        if self._wait_for_driver(lambda: lock_file.exists() and self._get_position() >= fault.position):
            due_time = time.monotonic() + fault.delay_seconds
        if not self._wait_for_driver(lambda: time.monotonic() >= due_time and self._has_target(fault.kind)):
            return None
        stage = STAGES[self._get_position()[0]]
        print(f"  {fault.kind} in {stage}", flush=True)
        if fault.kind == "worker killed":
            signal_processes([self.generator.choice(self.workers)])
        elif fault.kind == "trial hung":
            if not self._hang_trial():
                return None
        elif fault.kind == "node lost":
            assert self.cluster is not None
            self.cluster.replace_worker_node()
        elif fault.kind == "record truncated":
            self._truncate_file()
        else:
            self._stop_driver(fault.kind, stage)
            self._start_driver()
        return stage

    def finish_run(self) -> None:
        self._wait_for_driver()
        assert self.driver.returncode == 0, f"exit code {self.driver.returncode}"
        self._check_driver_exit()
        self.monitor.check_finished_run(search_trials=TRIAL_COUNTS["search"], refine_trials=TRIAL_COUNTS["refine"])
        self.monitor.check_confirmation_count()

    def _start_driver(self) -> None:
        self.truncated_names.clear()
        with self.output_file.open("w") as output:
            self.driver = subprocess.Popen(
                self.command, env=os.environ | self.environment, stdout=output, stderr=output, start_new_session=True
            )

    def _wait_for_driver(self, condition: Callable[[], object] = lambda: False) -> bool:
        """Wait until `condition` is true or the driver exits. Return whether the driver is still running."""

        def should_stop_waiting() -> object:
            self.monitor.poll_records()
            return self.driver.poll() is not None or condition()

        assert wait_until(should_stop_waiting, TIMEOUT_SECONDS), f"the sweep timed out after {TIMEOUT_SECONDS} s"
        return self.driver.poll() is None

    def _get_position(self) -> tuple[int, int]:
        """Return the index of this invocation's current stage, and the number of that stage's trials."""
        records, output = self.monitor.records.values(), self.output_file.read_text()
        if "Plan:" not in output or not records:
            return 0, 0
        if re.search(r"^confirm: \d+ completed", output, re.MULTILINE):
            return STAGES.index("export"), 0
        stage = max(records, key=lambda record: record.trial).stage
        return STAGES.index(stage), sum(record.stage == stage for record in records)

    def _has_target(self, kind: str) -> bool:
        if kind == "node lost":
            return self.cluster is not None and self.cluster.is_worker_node_busy()
        if kind == "trial hung":  # A trial that hangs again before it has progressed fails by design.
            running_trials = {record.trial for record in self.monitor.records.values() if record.status == "running"}
            return running_trials.isdisjoint(self._list_restarted_trials())
        self.workers = list_workers()
        return kind != "worker killed" or bool(self.workers)

    def _list_restarted_trials(self) -> list[int]:
        return [int(trial) for trial in re.findall(r"^Restarting trial (\d+)", self.output_file.read_text(), re.M)]

    def _hang_trial(self) -> bool:
        """Block the next training step until its trial is restarted. Return False if no step follows."""
        hang_file, restart_count = Path(self.environment["TINY_HANG_FILE"]), len(self._list_restarted_trials())
        hang_file.touch()
        self._wait_for_driver(lambda: not hang_file.exists() or self._get_position()[0] == STAGES.index("export"))
        if hang_file.exists():
            hang_file.unlink()
            return False
        assert self._wait_for_driver(lambda: len(self._list_restarted_trials()) > restart_count), "no trial restarted"
        return True

    def _truncate_file(self) -> None:
        """Truncate a trial record, run.json, a backup or a paused trial's state, but never a file and its backup."""
        patterns = ["trials/*.json"] * 3 + ["run.json", "backup/**/*.json", "checkpoints/*.state.safetensors"]
        files_by_pattern = [
            [file for file in sorted(self.monitor.directory.glob(pattern)) if file.name not in self.truncated_names]
            for pattern in patterns
        ]
        file = self.generator.choice(self.generator.choice([files for files in files_by_pattern if files]))
        self.truncated_names.add(file.name)
        try:
            os.truncate(file, int(self.generator.random() * file.stat().st_size))
        except FileNotFoundError:  # The trial finished after the glob, which deleted its state.
            self._truncate_file()

    def _stop_driver(self, kind: str, stage: str) -> None:
        if kind == "disk full":
            with fill_disk(self.disk, self.generator.choice([0, 4096, 16384])) as refill_disk:
                self._wait_for_driver(refill_disk)
            last_line = self.output_file.read_text().splitlines()[-1]
            assert self.driver.returncode == 0 or "No space left" in last_line, "the error omits the full disk"
        else:
            recipients, numbers = SIGNAL_FAULTS[kind]
            number = self.generator.choice(numbers)
            self._send_signal(recipients, number)
            if self.generator.random() < 0.5:  # A second signal must not interrupt saving.
                time.sleep(self.generator.uniform(0, 0.1))
                self._send_signal(recipients, number)
            exit_code = self.driver.wait(EXIT_TIMEOUT_SECONDS)
            if kind != "SIGKILL" and stage in TRIAL_COUNTS:
                assert exit_code == 130, f"exit code {exit_code} after {number.name}"
                self.monitor.check_interrupted_run()
            else:  # The interpreter may be starting or exiting, without raysweep's handlers.
                assert exit_code in (0, 130, -number), f"exit code {exit_code} after {number.name}"
        self._check_driver_exit()

    def _send_signal(self, recipients: str, number: int) -> None:
        """The driver is not reaped before `wait`, so its id is valid even if it has exited."""
        if recipients == "group":
            os.killpg(self.driver.pid, number)
        else:
            driver = psutil.Process(self.driver.pid)
            signal_processes([driver, *(driver.children(recursive=True) if recipients == "tree" else [])], number)

    def _check_driver_exit(self) -> None:
        assert "Traceback" not in self.output_file.read_text(), "the driver printed a traceback"
        list_orphans = list_workers if self.cluster else list_processes
        assert wait_until(lambda: not list_orphans(), 60), f"orphaned processes: {list_orphans()}"
        self.monitor.check_stopped_run()


def run_sweep(
    faults: list[Fault], generator: random.Random, options: list[str], *, on_cluster: bool
) -> list[tuple[str, str]]:
    """Run one sweep to its end, and return the kind and stage of each injected fault."""
    from fault_checks import EXPERIMENT_FILE, RunMonitor  # Imports Ray, which reads its environment at import.

    injected = []
    with ExitStack() as stack:
        disk, log_directory = (
            stack.enter_context(create_small_disk()),
            stack.enter_context(tempfile.TemporaryDirectory()),
        )
        environment = {"TINY_STEP_SECONDS": "0.03", "TINY_HANG_FILE": str(Path(log_directory, "hang"))}
        cluster = stack.enter_context(start_cluster(environment)) if on_cluster else None
        monitor = RunMonitor(disk / "run", Path(log_directory, "trial_starts"))
        command = [sys.executable, "-m", "raysweep", "run", str(EXPERIMENT_FILE), "--out", str(monitor.directory)]
        command += [*options, "--address", cluster.address] if cluster else options
        injector = FaultInjector(monitor, command, environment, cluster, generator)
        try:
            for fault in faults:
                if stage := injector.inject_fault(fault):
                    injected.append((fault.kind, stage))
            injector.finish_run()
        except Exception:
            print(f"FAIL. Output of the last invocation:\n{injector.output_file.read_text()}", flush=True)
            copy = shutil.copytree(monitor.directory, tempfile.mkdtemp(prefix="raysweep-fault-"), dirs_exist_ok=True)
            print(f"Copied the run directory to {copy}.")
            raise
    print(f"The sweep finished with {len(monitor.records)} trials and passed every check.", flush=True)
    return injected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--cluster", action="store_true", help="run on two nodes, and also inject node failures")
    arguments, options = parser.parse_known_args()
    if os.getpid() != 1:
        os.execvp(UNSHARE_COMMAND[0], [*UNSHARE_COMMAND, sys.executable, __file__, *sys.argv[1:]])
    # Under nohup or in a shell's background job these are ignored, which a driver would inherit, unlike a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: None)
    start_time = time.monotonic()
    injected: list[tuple[str, str]] = []
    with tempfile.TemporaryDirectory() as home:
        configure_namespace(Path(home))
        seed_generator = random.Random(arguments.seed)
        while (remaining_count := arguments.faults - len(injected)) > 0:
            generator = random.Random(seed_generator.random())
            # A sweep can finish before its last faults, and another sweep costs more than the surplus faults.
            fault_count = min(remaining_count, FAULTS_PER_SWEEP) + SURPLUS_FAULTS
            faults = sample_faults(generator, fault_count, on_cluster=arguments.cluster)
            injected += run_sweep(faults, generator, options, on_cluster=arguments.cluster)
    for column in zip(*injected, strict=True):
        print(", ".join(f"{name}: {count}" for name, count in Counter(column).most_common()))
    print(f"PASS: {len(injected)} faults in {(time.monotonic() - start_time) / 60:.1f} min.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
