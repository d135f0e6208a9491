"""Cost estimates, the size of a sweep and its forecast duration."""
