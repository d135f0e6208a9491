"""Ray's private API is used only in raysweep/tuning/compat.py, which reports a missing part in one line."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError

import raysweep
from raysweep import SweepError
from raysweep.tuning import compat

PACKAGE_DIRECTORY = Path(raysweep.__file__).parent
PRIVATE_NAME = re.compile(r"\bray(\.\w+)*\.(_[a-z]|core\b|dashboard\b|experimental\b)|\bray\.tune\.execution\b")
PUBLIC_MODULES = {
    "ray",
    "ray.actor",
    "ray.exceptions",
    "ray.job_submission",
    "ray.tune.experiment",
    "ray.tune.schedulers",
    "ray.tune.search",
    "ray.util.placement_group",
    "ray.util.scheduling_strategies",
}


def is_private(name):
    return name.startswith("__ray") or (name.startswith("_") and not name.startswith("__"))


def list_imported_modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module or ""] if isinstance(node, ast.ImportFrom) else []


def find_private_uses(source):
    """Return the private Ray names in `source`.

    Types are not inferred, so in a module that imports Ray, any private attribute or keyword argument that the module
    does not define itself counts.
    """
    nodes = list(ast.walk(ast.parse(source)))
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    uses = [match[0] for string in strings if (match := PRIVATE_NAME.search(string))]
    ray_imports = {node: name for node in nodes for name in list_imported_modules(node) if name.split(".")[0] == "ray"}
    if not ray_imports:
        return uses
    for node, module in ray_imports.items():
        uses += [module] if module not in PUBLIC_MODULES else [a.name for a in node.names if is_private(a.name)]
    defined_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    defined_names |= {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    for node in nodes:
        if isinstance(node, ast.keyword) and is_private(node.arg or ""):
            uses.append(node.arg)
        elif isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) == "self" and node.attr in defined_names
            if (is_private(node.attr) and not is_own) or PRIVATE_NAME.fullmatch(ast.unparse(node)):
                uses.append(node.attr)
    return uses


def test_only_compat_uses_private_ray_api():
    uses = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix(): find_private_uses(path.read_text())
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    assert uses.pop("tuning/compat.py")
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private.utils import set_sigterm_handler",
        "from ray.tune.trainable.trainable import Trainable",
        "from ray import _raylet",
        "import ray; ray.experimental.internal_kv",
        "import ray; ray.init(_temp_dir=directory)",
        "import ray; wrapper._tune_controller",
        "import ray; actor.__ray_ready__.remote()",
        "import ray; super()._do_request()",
        "patch('ray._private.node.Node.start_monitor')",
    ],
)
def test_scan_detects_private_use(source):
    assert find_private_uses(source)


def test_missing_tune_attribute_raises_one_line_error():
    controller_wrapper = SimpleNamespace(_tune_controller=SimpleNamespace())
    with pytest.raises(SweepError, match=r"^raysweep does not support Ray .*: it has no .*_actor_manager\. .*$"):
        compat.TuneControllerAdapter(controller_wrapper, resource_manager=None)


def test_unimplemented_resource_manager_method_raises_one_line_error():
    controller_wrapper = SimpleNamespace(_tune_controller=SimpleNamespace(_actor_manager=None))
    with pytest.raises(SweepError, match=r"does not support Ray .*: it requires ResourceManager\.acquire_resources"):
        compat.TuneControllerAdapter(controller_wrapper, resource_manager=object())


def test_missing_actor_error_attribute_is_reported(monkeypatch):
    assert compat.is_constructor_error(RayActorError(actor_init_failed=True))
    assert not compat.is_constructor_error(ValueError())
    monkeypatch.delattr(RayActorError, "actor_init_failed")
    with pytest.raises(SweepError, match=r"it has no RayActorError\.actor_init_failed"):
        compat.is_constructor_error(RayActorError())
