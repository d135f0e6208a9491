import importlib
import subprocess
import sys

import pandas as pd
import pytest

from raysweep.tasks.code_digests import compute_code_digests

SOURCE = '''
import functools, logging, threading
from dataclasses import dataclass
import numpy as np, pandas as pd, torch
from random import randint
from torch import nn
from raysweep import Experiment, LoopTask, uniform
import helpers
from helpers import activate

SCALE, NAMES, LOCK, LOG = 2.0, {"a", "b", "c"}, threading.Lock(), logging.getLogger("x")
ARRAY, TENSOR, FRAME = np.arange(6).reshape(2, 3), torch.ones(3), pd.DataFrame({"a": [1.5], "b": ["left"]})
UNUSED = 1
OTHERS = randint, np.random.rand, torch.ones(2, device="meta"), torch.tensor([1j]).conj(), np.array(["a", None])
VIEW = {"key": 0.25}.items()

@functools.singledispatch
def convert(x):
    return x

@convert.register
def convert_integer(x: int):
    return x + 110

def subtract(a, b):
    return max(a - b, 0, key=abs) * subtract.factor

subtract.factor = 120

class Net(nn.Module):
    width = 8
    def forward(self, x):
        return activate(x) + 10
    @staticmethod
    def shift(x):
        return x + 20
    @property
    def size(self):
        return 30

@torch.no_grad()
def evaluate(x):
    return x + 40

@functools.lru_cache
def lookup(x):
    return x + 50

def make_offset(amount):
    return lambda x: x + amount

def power(x, exponent=3):
    return power(x ** exponent)

offset, square = make_offset(60), functools.partial(power, exponent=2)

@dataclass(frozen=True)
class Config:
    x: float = 0.5

def train(config, trial):
    """Docstring."""
    # Comment.
    import deferred
    from package.module import value
    print(OTHERS, VIEW, convert, subtract)
    values = [SCALE * item for item in NAMES], ARRAY, TENSOR, FRAME, LOCK, LOG, experiment, Config
    return Net, evaluate, lookup, offset, square, helpers, deferred, values, 70

experiment = Experiment(task=LoopTask(train=train, metric="m", mode="max"), space=Config(x=uniform(0, 1)), trials=5)
'''
FILES = {
    "main.py": SOURCE,
    "helpers.py": "LIMIT = 80\ndef activate(x):\n    return x + 90\n",
    "deferred.py": "import transitive  # Remark.\n",
    "package/module.py": "from sibling import value\n",
    "sibling.py": "value = 130\n",
    "transitive.py": "VALUE = 100\n",
}


@pytest.fixture
def digest_sources(tmp_path_factory, monkeypatch):
    """Return a function that executes `FILES`, edited, without a source file as in a notebook, and hashes `train`."""

    original_path = list(sys.path)

    def digest(old="", new=""):
        directory = tmp_path_factory.mktemp("code")
        assert any(old in source for source in FILES.values())
        for name, source in FILES.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(source.replace(old, new))
        monkeypatch.setattr(sys, "path", [str(directory), *original_path])
        importlib.invalidate_caches()
        namespace = {"__name__": "__main__"}
        exec(SOURCE.replace(old, new), namespace)
        try:
            return compute_code_digests({"train": namespace["train"]})
        finally:
            del sys.modules["helpers"]

    return digest


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("values, 70", "values, 71", "train"),
        ("x) + 10", "x) - 10", "Net.forward"),
        ("x + 20", "x + 21", "Net.shift"),
        ("return 30", "return 31", "Net.size"),
        ("width = 8", "width = 9", "Net"),
        ("x + 40", "x + 41", "evaluate"),
        ("x + 50", "x + 51", "lookup"),
        ("make_offset(60)", "make_offset(61)", "make_offset.<locals>.<lambda>"),
        ("exponent=2", "exponent=4", "square"),
        ("exponent=3", "exponent=5", "power"),
        ("2.0, {", "2.5, {", "SCALE"),
        ('"c"}', '"d"}', "NAMES"),
        ("reshape(2, 3)", "reshape(3, 2)", "ARRAY"),
        ("torch.ones", "torch.zeros", "TENSOR"),
        ('"left"', '"right"', "FRAME"),
        ("key=abs", "default=abs", "subtract"),
        ("subtract(a, b)", "subtract(b, a)", "subtract"),
        ("factor = 120", "factor = 121", "subtract"),
        ("x + 110", "x + 111", "convert_integer"),
        ("0.25", "0.75", "VIEW"),
        ("value = 130", "value = 131", "sibling.py"),
        ("LIMIT = 80", "LIMIT = 81", "LIMIT"),
        ("x + 90", "x + 91", "activate"),
        ("VALUE = 100", "VALUE = 101", "transitive.py"),
    ],
)
def test_an_edit_changes_only_the_digest_of_what_was_edited(digest_sources, old, new, name):
    before, after = digest_sources(), digest_sources(old, new)
    assert [key for key in before if before[key] != after[key]] == [name]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# Comment.", "# Another\n\n    # comment."),
        ('"""Docstring."""', ""),
        ("# Remark.", "\n\n"),
        ("uniform(0, 1)", "uniform(0, 2)"),
        ("trials=5", "trials=50"),
        ("UNUSED = 1", "UNUSED = 2\n\n"),
    ],
)
def test_comments_ranges_sizes_and_unreferenced_values_change_no_digest(digest_sources, old, new):
    assert digest_sources(old, new) == digest_sources()


def test_a_function_that_is_selected_by_name_is_hashed():
    def digest_source(constant):
        namespace = {}
        exec(f"def relu(): return {constant}\ndef train(name): return globals()[name]()", namespace)
        return compute_code_digests({"train": namespace["train"]})

    assert digest_source(1) == digest_source(1) != digest_source(2)


def test_the_memory_layout_of_a_data_frame_changes_no_digest():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"]})
    frame["c"] = [3.0, 4.0]
    before = compute_code_digests({"frame": frame})
    assert frame.values.shape == (2, 3)
    assert compute_code_digests({"frame": frame}) == compute_code_digests({"frame": frame.copy()}) == before


def test_digests_are_equal_across_processes_and_directories(digest_sources, tmp_path):
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    footer = "from raysweep.tasks.code_digests import *\nprint(compute_code_digests({'train': train}))"
    (tmp_path / "main.py").write_text(SOURCE + footer)
    output = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert output.stdout.strip() == str(digest_sources())
