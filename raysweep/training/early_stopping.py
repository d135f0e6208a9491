"""The early-stopping rule, for both raysweep's trainer and user-defined training loops."""


def should_stop_early(patience: int | None, *, steps_since_best: float, steps_per_epoch: int) -> bool:
    """Return whether the validation score has not improved for `patience` epochs. None disables early stopping."""
    return patience is not None and steps_since_best >= patience * steps_per_epoch
