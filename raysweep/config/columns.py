"""Column names of the result tables that users' hyperparameters and metrics must not shadow."""

RESERVED_COLUMNS = (
    *("trial", "stage", "status", "epochs", "seconds", "seed", "origin", "max_epochs", "error"),
    *("examples", "train_loss"),
)


def get_column_name(hyperparameter: str) -> str:
    """Return a hyperparameter's column. As in Ray Tune's tables, a prefix sets it apart from a reserved one."""
    return f"config/{hyperparameter}" if hyperparameter in RESERVED_COLUMNS else hyperparameter
