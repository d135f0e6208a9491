"""Every use of Ray's private modules, attributes and options.

Each one is resolved at call time and raises a one-line SweepError if the installed Ray lacks it. Review this module,
and run `scripts/check_private.py`, before raising the upper bound on Ray's version.

Workers import this module before Ray sets their thread count, so it must not import `ray.tune`: that loads numpy,
whose BLAS would start one thread per core.
"""

import inspect
import logging
import pkgutil
import subprocess
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray
from ray.exceptions import RayActorError, RayTaskError

from raysweep.config.errors import SweepError
from raysweep.tuning.signals import TERMINATING_SIGNALS, block_terminating_signals

DISABLED_PORT = -1

# Guard


def make_unsupported_error(reason: str) -> SweepError:
    return SweepError(
        f"raysweep does not support Ray {ray.__version__}: {reason}. "
        "Install a tested version: pip install 'ray[tune]==2.61.*'"
    )


def _resolve_name(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise make_unsupported_error(f"it has no {name}") from error


def _get_attribute(owner: object, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError as error:
        raise make_unsupported_error(f"it has no {type(owner).__name__}.{path}") from error


def _set_attribute(owner: object, name: str, value: object) -> None:
    _get_attribute(owner, name)
    setattr(owner, name, value)


def _patch_name(stack: ExitStack, name: str, value: object) -> None:
    """Replace the object at the dotted `name` with `value` until `stack` closes."""
    _resolve_name(name)
    stack.enter_context(patch(name, value))


def _skip_call(*args: object, **kwargs: object) -> None:
    pass


# Driver


def disable_driver_side_effects(stack: ExitStack) -> None:
    # Ray prints the raylet's notices, such as a worker's death, even with log_to_driver=False.
    _patch_name(stack, "ray._private.worker.print_to_stdstream", _skip_call)
    # ray.init installs a SIGTERM handler that calls sys.exit.
    _patch_name(stack, "ray._private.utils.set_sigterm_handler", _skip_call)
    # Connecting installs a C++ handler that prints a stack trace on SIGTERM, and disconnecting resets it to SIG_DFL.
    _patch_name(stack, "ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
    # Under `uv run`, Ray uploads the working directory and builds a second environment for workers.
    _patch_name(stack, "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    # A Ray call from another thread, made while the driver is not connected, would start a default Ray instance.
    _patch_name(stack, "ray._private.auto_init_hook.enable_auto_connect", False)


def preserve_tune_parameters(stack: ExitStack) -> None:
    """Restore the arguments of earlier `tune.with_parameters` calls when `stack` closes.

    ray.init moves them to the object store, so a later run of any of these trainables would fail.
    """
    for hook in _resolve_name("ray._private.worker._post_init_hooks"):
        if arguments := getattr(getattr(hook, "__self__", None), "to_flush", None):
            stack.callback(arguments.update, dict(arguments))


def reject_unresolved_address(stack: ExitStack, message: str) -> None:
    """Make ray.init raise ValueError(message) for an address, such as "local", that would start a default instance."""
    name = "ray._private.services.canonicalize_bootstrap_address"
    canonicalize_address = _resolve_name(name)

    def resolve_address(*args: object, **kwargs: object) -> str:
        if (address := canonicalize_address(*args, **kwargs)) is None:
            raise ValueError(message)
        return address

    _patch_name(stack, name, resolve_address)


def add_pickle_reducers(stack: ExitStack, reducers: Mapping[type, Callable[[Any], Any]]) -> None:
    """Unlike `ray.util.register_serializer`, this restores the previous reducers when `stack` closes."""
    table = _resolve_name("ray.cloudpickle.CloudPickler._dispatch_table")
    # Only these entries may be restored. Ray adds its reducers of ObjectRef and ActorHandle to the table at first use.
    for value_type, reducer in reducers.items():
        if value_type in table:
            stack.callback(table.__setitem__, value_type, table[value_type])
        else:
            stack.callback(table.pop, value_type)
        table[value_type] = reducer


def get_infeasible_requests() -> list[Mapping[str, float]]:
    """Return the resource bundles that fit no node type of the autoscaler. Ray's SDK omits them from the status."""
    serialized_status = _resolve_name("ray.experimental.internal_kv.internal_kv_get_gcs_client")().get_cluster_status()
    status = _resolve_name("ray.core.generated.autoscaler_pb2.GetClusterStatusReply").FromString(serialized_status)
    return [request.resources_bundle for request in status.autoscaling_state.infeasible_resource_requests]


def is_constructor_error(error: BaseException) -> bool:
    """Return whether an actor died because its constructor raised an exception."""
    return isinstance(error, RayActorError) and bool(_get_attribute(error, "actor_init_failed"))


def create_job_client(address: str, get_timeout_seconds: Callable[[str], float]) -> Any:
    """Create a JobSubmissionClient that logs only errors and has a timeout per endpoint. Ray sets no timeout."""
    client_class = _resolve_name("ray.job_submission.JobSubmissionClient")
    send_request = _resolve_name("ray.job_submission.JobSubmissionClient._do_request")

    def send_with_timeout(client: object, method: str, endpoint: str, **options: Any) -> Any:
        return send_request(client, method, endpoint, timeout=get_timeout_seconds(endpoint), **options)

    for module in ("dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env.packaging"):
        logging.getLogger(f"ray.{module}").setLevel(logging.ERROR)
    return type("JobClient", (client_class,), {"_do_request": send_with_timeout})(address)


# Private Ray instance


def make_private_init_options(*, temporary_directory: Path, preload_module: str) -> dict[str, Any]:
    """Return undocumented arguments for ray.init. Each worker imports `preload_module` at startup."""
    system_config = {
        "enable_metrics_collection": False,
        # Workers otherwise run at nice 15, and any other busy process starves them.
        "worker_niceness": 0,
        "preload_python_modules": [preload_module],
        # The raylet holds its agents' standard input open, and they exit when it closes.
        "enable_pipe_based_agent_to_parent_health_check": True,
        # Prestarted workers lack the runtime environment of the pool's actors, so they would never be used.
        "enable_worker_prestart": False,
        "prestart_worker_first_driver": False,
    }
    return {"_temp_dir": str(temporary_directory), "_system_config": system_config}


def make_authentication_reloader() -> Callable[[], None]:
    """Return a function that makes Ray's C++ core reread its settings and token, which it caches per process."""
    initialize_config = _resolve_name("ray._raylet.Config.initialize")
    token_loader = _resolve_name("ray._raylet.AuthenticationTokenLoader")

    def reload_authentication() -> None:
        initialize_config("")
        token_loader.instance().reset_cache()

    return reload_authentication


def is_token_authentication_enabled() -> bool:
    return bool(_resolve_name("ray._private.authentication.authentication_utils.is_token_auth_enabled")())


def bind_to_loopback(stack: ExitStack) -> None:
    # Ray's servers bind the node's address. On Linux that is the external one, even if 127.0.0.1 is requested,
    # unless this constant, which is read at import, is False.
    _patch_name(stack, "ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


def disable_metadata_requests(stack: ExitStack) -> None:
    # Ray starts the dashboard process even with include_dashboard=False. Its UsageStatsHead.run queries the cloud
    # metadata addresses before it checks whether usage statistics are enabled.
    _patch_name(stack, "ray._private.node.Node.start_api_server", _skip_call)
    # If it detects TPU chips, Ray queries Google's metadata server about them.
    count_tpus = "ray._private.accelerators.tpu.TPUAcceleratorManager.get_current_node_num_accelerators"
    _patch_name(stack, count_tpus, staticmethod(lambda: 0))


def get_thread_count_variables() -> list[str]:
    """Return the environment variables that Ray sets to a worker's CPU count, if they are unset."""
    return list(_resolve_name("ray._private.ray_constants.get_num_threads_env_vars")())


def limit_node_processes(
    stack: ExitStack,
    processes: list[subprocess.Popen[bytes]],
    *,
    patch_raylet_environment: Callable[[], Any],
    allows_runtime_env: bool,
) -> None:
    """Allow only the processes that one node needs, and append each to `processes`. The caller must kill them.

    The raylet, and so every worker, starts inside the context manager that `patch_raylet_environment` returns.
    """
    name = "ray._private.services.start_ray_process"
    start_ray_process = _resolve_name(name)

    def start_allowed_process(command: list[str], process_type: str, *args: object, **kwargs: object) -> Any:
        # The reaper replaces Linux's parent-death signal on other systems.
        if process_type not in ("gcs_server", "raylet", "reaper"):
            raise make_unsupported_error(f"it starts a {process_type} process")
        with ExitStack() as environment:
            if process_type == "raylet":
                command = _replace_agent_commands(command, allows_runtime_env=allows_runtime_env)
                environment.enter_context(patch_raylet_environment())
            # A signal to the process group reaches Ray too, and the driver blocks for a minute on a dead GCS and then
            # exits without saving. The reaper relies on its own SIGTERM handler.
            if process_type != "reaper":
                environment.enter_context(block_terminating_signals())
            process_info = start_ray_process(command, process_type, *args, **kwargs)
        processes.append(process_info.process)
        return process_info

    _patch_name(stack, name, start_allowed_process)
    # This imports the dashboard's dependencies, only to choose a flag of the dashboard agent.
    _patch_name(stack, "ray._private.utils.get_dashboard_dependency_error", _skip_call)
    _patch_name(stack, "ray._private.node.Node.start_monitor", _skip_call)
    _patch_name(stack, "ray._private.node.Node.start_log_monitor", _skip_call)
    # Ray's own shutdown does not wait for workers, and kills nothing if ray.init was interrupted.
    _patch_name(stack, "ray._private.node.Node.kill_all_processes", _skip_call)


def _replace_agent_commands(raylet_command: list[str], *, allows_runtime_env: bool) -> list[str]:
    """Disable the raylet's agents that are not needed, and make both agents exit with it."""
    flags = dict(argument.partition("=")[::2] for argument in raylet_command)
    dashboard_flag, runtime_env_flag = "--dashboard_agent_command", "--runtime_env_agent_command"
    if not {dashboard_flag, runtime_env_flag, "--session_dir", "--node_id"} <= flags.keys():
        raise make_unsupported_error("the raylet takes different arguments")
    # The raylet requires an agent for metrics, logs and jobs, and waits for its ports. It gets an idle shell, and
    # a port that Ray reads as disabled.
    services = ["METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"]
    for service in services if allows_runtime_env else [*services, "RUNTIME_ENV_AGENT"]:
        port_name = _resolve_name(f"ray._raylet.{service}_PORT_NAME")
        _resolve_name("ray._raylet.persist_port")(flags["--session_dir"], flags["--node_id"], port_name, DISABLED_PORT)
    idle_shell = _format_shell_command("read _")
    # When the raylet is killed, the runtime environment agent hangs while reporting that to the dead GCS.
    watchdog = _format_shell_command('exec 3<&0; (read _ <&3; kill -9 $$) & exec "$0" "$@"')
    return [
        *(argument for argument in raylet_command if not argument.startswith((dashboard_flag, runtime_env_flag))),
        f"{dashboard_flag}={idle_shell}",
        f"{runtime_env_flag}={f'{watchdog} {flags[runtime_env_flag]}' if allows_runtime_env else idle_shell}",
    ]


def _format_shell_command(script: str) -> str:
    # A shell clears its inherited signal mask, and the raylet exits when an agent does.
    signal_names = " ".join(number.name.removeprefix("SIG") for number in TERMINATING_SIGNALS)
    return subprocess.list2cmdline(["sh", "-c", f'trap "" {signal_names}; {script}'])


def set_parent_death_signal() -> None:
    """Make Linux send SIGKILL to this process when its parent exits."""
    _resolve_name("ray._private.utils.set_kill_on_parent_death_linux")()


# Tune


def disable_tune_signal_handlers(stack: ExitStack) -> None:
    """With Tune's handlers, fit() returns normally after SIGINT or SIGUSR1. No option disables the second."""
    _patch_name(stack, "ray.tune.tune._setup_signal_catching", threading.Event)


def reduce_trial_overhead(stack: ExitStack) -> None:
    """Skip work that Tune repeats for each trial with the same result, until `stack` closes."""
    # Each of these fetches the trainable class from the GCS. Tune compares the resulting resource requests by value.
    for name in ("ray.tune.experiment.trial.validate_trainable", "ray.tune.experiment.trial.get_trainable_cls"):
        _patch_name(stack, name, cache(_resolve_name(name)))
    # Tune formats the whole experiment as a command line and parses that, to read only this option.
    _patch_name(stack, "ray.tune.experiment.config_parser._to_argv", lambda spec: ["--max-failures", "0"])


def install_tune_session(stack: ExitStack, session: object) -> None:
    """Direct `tune.report`, `tune.get_checkpoint` and `tune.get_context` to `session` until `stack` closes."""
    module = _resolve_name("ray.train._internal.session")
    stack.callback(setattr, module, "_session", _get_attribute(module, "_session"))
    module._session = session
    # As in Tune, a Ray task that needs more than the trial's resources raises an error instead of waiting forever.
    for name in ("ray.actor._actor_launch_hook", "ray.remote_function._task_launch_hook"):
        _patch_name(stack, name, _get_attribute(module, "_tune_task_and_actor_launch_hook"))


def make_trial_actor_class(cls: type) -> Any:
    """Return `cls` as an actor class with the runtime environment of Tune's trial actors, if Ray allows one."""
    if all(node.get("RuntimeEnvAgentPort") == DISABLED_PORT for node in ray.nodes()):
        return ray.remote(cls)  # The workers of a private instance inherit the driver's environment.
    return _resolve_name("ray.tune.execution.class_cache._ActorClassCache")().get(cls)


def make_empty_save_result() -> Any:
    """Return a result for `Trainable.save` that gives Tune no checkpoint to store."""
    return _resolve_name("ray.tune.trainable.trainable._TrainingResult")(checkpoint=None, metrics={})


def make_hosted_actor_class(actor_class: Any, worker: Any) -> Any:
    """Return a substitute for Tune's `actor_class` that constructs the trainable inside the running actor `worker`.

    Tune passes the resulting handle to ray.kill, which rejects a proxy, so the trainable's methods are set on the
    handle itself.
    """
    trainable_class = _get_attribute(actor_class, "__ray_actor_class__")

    def start_trainable(**kwargs: object) -> Any:
        construction = worker.start_trainable.remote(trainable_class, kwargs)
        # Tune awaits this method to learn whether the trainable's constructor succeeded.
        _set_attribute(worker, "__ray_ready__", SimpleNamespace(remote=lambda: construction))
        for name, _ in inspect.getmembers(trainable_class, inspect.isfunction):
            if not name.startswith("_"):
                setattr(worker, name, SimpleNamespace(remote=partial(worker.call_trainable.remote, name)))
        # Tune requests a placeholder result twice per trial, for the progress table that raysweep disables.
        worker.get_auto_filled_metrics = SimpleNamespace(remote=_skip_call)
        return worker

    return SimpleNamespace(remote=start_trainable)


def _check_resource_manager(resource_manager: object) -> None:
    """Check that `resource_manager` has every method of Ray's ResourceManager, a developer API that may change."""
    for name, _ in inspect.getmembers(_resolve_name("ray.air.execution.ResourceManager"), inspect.isfunction):
        if not name.startswith("_") and not hasattr(resource_manager, name):
            raise make_unsupported_error(f"it requires ResourceManager.{name}")


class TuneControllerAdapter:
    """The operations on Tune's controller that a scheduler has no public access to."""

    def __init__(self, controller_wrapper: Any, resource_manager: object) -> None:
        """`controller_wrapper` is the argument of a scheduler's hooks. No actor may have been requested yet."""
        self._controller = _get_attribute(controller_wrapper, "_tune_controller")
        self._actor_manager = _get_attribute(self._controller, "_actor_manager")
        self._cached_actor_limit = 0
        self.errors: dict[Any, BaseException] = {}
        """The exception of each Tune trial that failed."""
        self.reported_errors: dict[Any, str] = {}
        """The error message of each Tune trial whose next stop is a failure, although its trainable did not raise."""
        _check_resource_manager(resource_manager)
        # Tuner has no argument for the resource manager.
        _set_attribute(self._actor_manager, "_resource_manager", resource_manager)
        # Tune's snapshots serialize every trial for `Tuner.restore`, which raysweep never calls.
        _set_attribute(self._controller, "checkpoint", _skip_call)
        self._record_trial_errors()
        self._convert_memory_kills()
        self._convert_reported_errors()

    def _record_trial_errors(self) -> None:
        """Tune passes no exception to a scheduler, and `Trial.get_error` finds one only after the next snapshot."""
        process_trial_failure = _get_attribute(self._controller, "_process_trial_failure")

        def record_error(trial: Any, exception: Exception) -> None:
            self.errors[trial] = exception.cause if isinstance(exception, RayTaskError) else exception
            process_trial_failure(trial, exception=exception)

        self._controller._process_trial_failure = record_error

    def _convert_memory_kills(self) -> None:
        """When a node is low on memory, Ray kills a worker with an error type on which Tune aborts all trials."""
        handle_task_failure = _get_attribute(self._actor_manager, "_actor_task_failed")

        def convert_failure(tracked_actor_task: Any, exception: Exception) -> None:
            is_handled = isinstance(exception, RayActorError | RayTaskError)
            handle_task_failure(
                tracked_actor_task, exception if is_handled else RayActorError(error_msg=str(exception))
            )

        self._actor_manager._actor_task_failed = convert_failure

    def _convert_reported_errors(self) -> None:
        """A scheduler can only stop a trial, which Tune passes to callbacks as a completion."""
        stop_trial = _get_attribute(self._controller, "stop_trial")

        def stop_or_fail_trial(trial: Any) -> None:
            if trial in self.reported_errors:
                error = _resolve_name("ray.tune.TuneError")(self.reported_errors.pop(trial))
                self._controller._process_trial_failure(trial, error)
            else:
                stop_trial(trial)

        self._controller.stop_trial = stop_or_fail_trial

    def set_cached_actor_limit(self, trial: Any, limit: int) -> None:
        """Keep up to `limit` idle trainables for reuse. Tune stops one unless a trial is already queued for it."""
        increase_limit = _get_attribute(self._controller, "_actor_cache.increase_max")
        increase_limit(trial.placement_group_factory, limit - self._cached_actor_limit)
        self._cached_actor_limit = limit

    def stop_trial(self, trial: Any) -> None:
        _get_attribute(self._controller, "stop_trial")(trial)

    def kill_trial_actor(self, trial: Any) -> None:
        """Kill the worker of a running trial. Tune then handles it as a lost worker."""
        tracked_actor = _get_attribute(self._controller, "_trial_to_actor").get(trial)
        live_actors = _get_attribute(self._actor_manager, "_live_actors_to_ray_actors_resources")
        if tracked_actor in live_actors:
            ray.kill(live_actors[tracked_actor][0])

    def kill_live_actors(self) -> None:
        """Kill the actors that Tune still holds. After Ctrl-C, it leaves them running."""
        if ray.is_initialized():
            with suppress(KeyError):  # Ctrl-C can interrupt Tune between two updates of its state.
                _get_attribute(self._actor_manager, "cleanup")()
