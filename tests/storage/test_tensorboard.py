"""Event files, as TensorBoard's own loader and hparams backend read them."""

from dataclasses import replace

import pytest
from report_runs import DEFAULTS, add_trial, create_run
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.backend_context import Context

from raysweep.storage.writer import RunWriter


@pytest.fixture
def writer(tmp_path):
    return RunWriter(**vars(create_run(tmp_path, 0)))


def test_promoted_trial_extends_the_open_event_file(writer, tmp_path):
    record = add_trial(writer, DEFAULTS)
    writer.save_events(replace(record, status="paused", history=record.history[:1]))
    (path,) = (tmp_path / "tensorboard/trial-0000").iterdir()
    with path.open("rb") as file:
        previous = file.read()
        writer.save_events(record)
        assert previous + file.read() == path.read_bytes() != previous
    assert len(EventAccumulator(str(path.parent)).Reload().Scalars("validation/accuracy")) == 9


def test_rewritten_history_replaces_the_curve_and_status(writer, tmp_path):
    record, directory = add_trial(writer, DEFAULTS), str(tmp_path / "tensorboard/trial-0000")
    writer.save_events(replace(record, status="pruned", history=record.history[3:6]))
    running_accumulator = EventAccumulator(directory).Reload()
    writer.save_events(record)
    new_accumulator = EventAccumulator(directory)
    for accumulator in (running_accumulator, new_accumulator):
        scores = [event.value for event in accumulator.Reload().Scalars("validation/accuracy")]
        assert scores == pytest.approx([evaluation.metrics["accuracy"] for evaluation in record.history])
    assert b"completed" in new_accumulator.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_hyperparameter_that_is_inactive_in_the_first_trial_has_a_column(writer, tmp_path):
    for kind in ("caf\udce9", "<b>", None):
        writer.save_events(add_trial(writer, DEFAULTS | {"kind": kind}))
    directory = str(tmp_path / "tensorboard")
    multiplexer = EventMultiplexer().AddRunsFromDirectory(directory).Reload()
    backend, request = (
        Context(TBContext(data_provider=MultiplexerDataProvider(multiplexer, directory))),
        RequestContext(),
    )
    experiment = backend.experiment_from_metadata(
        request, "", True, backend.hparams_metadata(request, ""), backend.hparams_from_data_provider(request, "", None)
    )
    columns = {column.name: column for column in experiment.hparam_infos}
    assert "momentum" in columns
    assert [value[:4] for value in sorted(columns["kind"].domain_discrete)] == ["<b>", "None", "caf\\"]
    assert "best/accuracy" in {metric.name.tag for metric in experiment.metric_infos}
