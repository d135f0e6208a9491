"""The compute that pruning saved."""

from collections.abc import Sequence

from raysweep.report.formatting import format_count, format_duration
from raysweep.storage.records import TrialRecord


def describe_pruning_savings(records: Sequence[TrialRecord]) -> str | None:
    """Return a sentence on the groups that have a pruned trial, or None if there is none."""
    pruned = [record for record in records if record.status == "pruned"]
    if not pruned:
        return None
    trial_count = trained_epochs = skipped_epochs = saved_seconds = 0.0
    for group in {record.group for record in pruned}:
        group_records = [record for record in records if record.group == group]
        group_skipped_epochs = sum(record.max_epochs - record.epochs for record in pruned if record.group == group)
        # Start-up dominates the duration of a short trial, so estimate seconds per epoch from completed trials.
        timed = [record for record in group_records if record.status == "completed"] or group_records
        seconds_per_epoch = sum(record.seconds for record in timed) / (sum(record.epochs for record in timed) or 1)
        trial_count += len(group_records)
        trained_epochs += sum(record.epochs for record in group_records)
        skipped_epochs += group_skipped_epochs
        saved_seconds += group_skipped_epochs * seconds_per_epoch
    total_epochs = trained_epochs + skipped_epochs
    return (
        f"Pruning stopped {len(pruned):,} of {format_count(trial_count, 'trial')} early and saved "
        f"{skipped_epochs / total_epochs:.0%} of the compute: {format_count(round(trained_epochs, 1), 'epoch')} "
        f"instead of {total_epochs:,.0f}, or about {format_duration(saved_seconds)} of worker time."
    )
