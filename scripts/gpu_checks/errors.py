"""The error that fails a check."""


class CheckError(Exception):
    """A check's result differs from the expected one."""


def require_condition(condition: bool, message: str) -> None:
    if not condition:
        raise CheckError(message)
