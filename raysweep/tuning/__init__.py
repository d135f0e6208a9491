"""Execution on Ray: the runtime, the worker pool, and the Tune scheduler and trainables."""
