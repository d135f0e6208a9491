"""Writing a trial record as TensorBoard events, so that a running TensorBoard follows its changes."""

import re
import struct
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import hparams

from raysweep.config.objective import Objective
from raysweep.storage.records import TrialRecord
from raysweep.storage.store import Store

EVENT_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.raysweep")


def write_events(store: Store, record: TrialRecord, objective: Objective, *, start_time: float) -> None:
    """Append the record's new events to its event file or, if earlier events have changed, start the next file.

    TensorBoard keeps an event file open and reads on from its last offset, so it never sees a file that was replaced.
    """
    directory = f"tensorboard/trial-{record.trial:04d}"
    content = _serialize_events(record, objective, start_time=start_time)
    matches = filter(None, map(EVENT_FILE_NAME.fullmatch, store.list_names(directory)))
    paths = {int(match[1]): f"{directory}/{match[0]}" for match in matches}
    index = max(paths, default=0)
    if paths and content.startswith(previous := store.read_bytes(paths[index])):
        if store.is_local:
            with Path(store.get_path(paths[index])).open("ab") as file:
                file.write(content[len(previous) :])
        else:
            store.write_bytes(paths[index], content)
        return
    store.write_bytes(f"{directory}/events.out.tfevents.{index + 1:06d}.raysweep", content)
    # TensorBoard shows the first hyperparameters that it finds for a run, and can stall at a deleted file.
    if paths:
        store.write_bytes(paths[index], b"")


def _escape_surrogates(text: str) -> str:
    """Protobuf strings must be valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _collect_hyperparameters(record: TrialRecord) -> dict[str, bool | int | float | str]:
    """Return the active hyperparameters. None is a value of its own unless it marks an inactive one."""
    return {
        name: value if isinstance(value, int | float) else _escape_surrogates(str(value))
        for name, value in record.display_config.items()
        if value is not None or (name in record.config and record.config[name] is None)
    }


def _make_scalar_summary(values: dict[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


def _serialize_events(record: TrialRecord, objective: Objective, *, start_time: float) -> bytes:
    """Return scalars for each evaluation and, for a finished trial, its hyperparameters and best metrics."""
    events = [
        Event(wall_time=start_time, file_version="brain.Event:2"),
        # This makes TensorBoard discard the points that it read from an earlier file.
        Event(wall_time=start_time, step=0, session_log=SessionLog(status=SessionLog.START)),
    ]
    for index, evaluation in enumerate(record.history, start=1):
        values = {f"validation/{name}": value for name, value in evaluation.metrics.items()}
        if evaluation.train_loss is not None:
            values["train/loss"] = evaluation.train_loss
        step = index if evaluation.examples is None else evaluation.examples
        events.append(Event(wall_time=start_time + evaluation.clock, step=step, summary=_make_scalar_summary(values)))
    if record.is_finished:
        settings = _collect_hyperparameters(record) | {"stage": record.stage, "status": record.status}
        best = {f"best/{name}": value for name, value in record.get_best_metrics(objective).items()}
        # TensorBoard takes its columns from the first experiment summary that it finds, which would lack that trial's
        # inactive hyperparameters. Without one, it infers them from all trials.
        _, session_start, session_end = hparams(settings, best)
        summaries = [session_start, session_end, _make_scalar_summary(best)]
        events += [Event(wall_time=events[-1].wall_time, summary=summary) for summary in summaries]
    # SummaryWriter would start a thread for each trial, and can't write through pyarrow.fs.
    return b"".join(_frame_record(event.SerializeToString(deterministic=True)) for event in events)


def _frame_record(content: bytes) -> bytes:
    """Return one TFRecord: the length and the content, each followed by its checksum."""
    return b"".join(
        part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(content)), content)
    )
