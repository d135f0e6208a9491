"""The trainer that all built-in tasks share, with its optimizers and profiling."""
