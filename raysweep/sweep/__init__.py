"""The pipeline of a run, its budget planning and its finalization."""
