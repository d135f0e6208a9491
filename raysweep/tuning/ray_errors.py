"""One-line summaries of Ray's multi-line exceptions."""


def get_last_line(error: BaseException) -> str:
    """Return the cause of an exception whose message ends with a remote traceback."""
    return str(error).strip().rpartition("\n")[2]
