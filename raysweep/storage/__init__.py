"""The run directory: typed metadata, trial records, checkpoints, locks and migrations."""
