"""The request that `submit` uploads with a job, and its validation on the head node."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from raysweep.config.errors import SweepError
from raysweep.config.options import Options
from raysweep.config.requirements import get_requirements

REQUEST_FILE = "raysweep-request.json"
ACCEPTED_MESSAGE = "The cluster has accepted the sweep."


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    target: str
    options: Options
    paths: dict[str, str]
    """Maps each option to the file or directory that it names on the submitting machine."""
    marker: str | None
    """The name of a file that the submitting machine wrote to --out, to verify that the cluster shares that storage."""

    def save(self, directory: Path) -> None:
        (directory / REQUEST_FILE).write_text(json.dumps(asdict(self)))

    @staticmethod
    def load() -> "JobRequest":
        fields = json.loads(Path(REQUEST_FILE).read_text())
        return JobRequest(**fields | {"options": Options(**fields["options"])})


def accept_request() -> JobRequest:
    """Load the uploaded request. Raise SweepError if the cluster lacks its packages, inputs or storage."""
    request = JobRequest.load()
    file = Path(request.target) if request.target.endswith(".py") else None
    if missing_packages := get_requirements(file).find_missing():
        raise SweepError(f"The cluster lacks {', '.join(missing_packages)}. Install that on every node.")
    errors = [
        f"{option} {path} exists on this machine but not on the cluster's head node. Copy it to the same path there, "
        "or pass a path that exists on the cluster."
        for option, path in request.paths.items()
        if not Path(path).exists()
    ]
    if request.marker and request.options.out:
        from raysweep.storage.store import Store

        store = Store.from_location(request.options.out)
        if not store.has_entry(request.marker):
            errors.append(
                f"--out {store.location} resolves to a different location on the cluster. "
                "Use an s3:// URI or a shared directory that both machines can access."
            )
        store.delete_file(request.marker)
    if errors:
        raise SweepError(" ".join(errors))
    print(ACCEPTED_MESSAGE)
    return request
