"""The options that control resources."""

import pytest
from tiny import load_task

from raysweep import SweepError
from raysweep.config.discovery import find_experiment
from raysweep.config.options import Options
from raysweep.sweep.run_metadata import build_metadata, get_default_directory


def test_max_concurrent_trials_changes_neither_identity_nor_request_nor_directory():
    experiment = find_experiment("resnet_digits")
    task = load_task(experiment.task, experiment.data, experiment.search_space.build_config(experiment.default_values))
    unlimited, limited = (
        build_metadata(options.apply_to(experiment), options, task, target="resnet_digits", start_time=0)
        for options in (Options(), Options(max_concurrent_trials=3))
    )
    assert (limited.identity, limited.request) == (unlimited.identity, unlimited.request)
    assert get_default_directory(limited) == get_default_directory(unlimited)


def test_max_concurrent_trials_must_be_positive():
    with pytest.raises(SweepError, match=r"--max-concurrent-trials .*1 or more"):
        Options(max_concurrent_trials=0)
