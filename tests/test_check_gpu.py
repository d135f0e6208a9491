"""The logic of scripts/check_gpu.py, on the CPU."""

import pytest
from check_gpu import iter_checks, run_checks
from gpu_checks.cases import iter_cases
from gpu_checks.errors import CheckError
from gpu_checks.training import check_training

from raysweep.data.device_cache import CPU
from raysweep.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("single_thread")


def test_every_check_passes_at_a_tiny_size(private_ray, tmp_path, capsys):
    failure_count = run_checks(iter_checks(tmp_path, CPU, tiny=True))
    output = capsys.readouterr().out
    assert failure_count == 0, output
    for expected in ("resumed 0", "4 trials ran out of memory", "test accuracy", "(target 2x)", "(target 5x)"):
        assert expected in output


def test_a_resume_that_loses_the_optimizer_state_is_detected(tmp_path, monkeypatch):
    load_state_dict = Trainer.load_state_dict
    monkeypatch.setattr(
        Trainer, "load_state_dict", lambda self, state: load_state_dict(self, state | {"optimizer": {}})
    )
    with pytest.raises(CheckError, match="the resumed run differs"):
        check_training(next(iter_cases(tmp_path)), CPU)


def test_a_failure_is_reported_and_later_checks_still_run(capsys):
    def raise_check_error():
        raise CheckError("wrong loss")

    assert run_checks([("first", raise_check_error), ("second", lambda: "passed")]) == 1
    first_line, second_line = capsys.readouterr().out.splitlines()
    assert first_line.startswith("FAILED  first:")
    assert "wrong loss" in first_line
    assert second_line == "ok      second: passed"
