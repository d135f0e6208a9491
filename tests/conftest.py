import os
import tempfile
from pathlib import Path

import pytest

# Set before anything imports Ray: a Ray call outside a session must fail, not start a default instance.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Workers import the helpers and test modules that trials refer to.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)


@pytest.fixture(scope="session", autouse=True)
def session_cache():
    with tempfile.TemporaryDirectory(prefix="raysweep-test-") as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYSWEEP_CACHE", directory)
        yield


@pytest.fixture(scope="module")
def private_ray(session_cache):
    """One private Ray instance for all sweeps of a test module."""
    from raysweep.tuning.runtime import ray_session

    with ray_session(cpus=2, gpus=0):
        yield


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    from tiny import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("vit"), "vit")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    from tiny import make_images

    return make_images(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="module")
def single_thread():
    """Small models train far slower on several threads if other tests are using the cores."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
