"""Conversion of format-1 JSON documents to the current format.

Each function recognizes the format from its own document, because a resumed run rewrites only the files that change.
Checkpoints and exported models are the same in both formats.
"""

from typing import Any

Document = dict[str, Any]

_CANDIDATE_KINDS = {"defaults": "defaults", "defaults as given": "initial_defaults"}


def migrate_metadata(content: Document) -> Document:
    if content["format_version"] != 1:
        return content
    settings = dict(content["experiment"]["task"])
    confirmation = content.get("confirmation")
    progress = {
        "start_time": content["started"],
        "elapsed_seconds": content.get("seconds", 0.0),
        "size": content.get("size"),
        "planned_request": content.get("planned_for"),
        "forecast_seconds": content.get("forecast_seconds"),
        "stages": [
            stage | {"group": _parse_group(label, stage["epochs"]), "completed_request": stage.get("done_for")}
            for label, stage in content["stages"].items()
        ],
        "confirmation": confirmation
        and confirmation | {"candidates": list(map(_migrate_candidate, confirmation["candidates"]))},
        "notes": content.get("notes", []),
    }
    experiment = content["experiment"] | {"task_type": settings.pop("type"), "task_settings": settings}
    return content | {"format_version": 2, "experiment": experiment, "progress": progress}


def migrate_record(content: Document) -> Document:
    if not isinstance(content["group"], str):
        return content
    group = _parse_group(content["group"], content["max_epochs"])
    return content | {"group": group, "display_config": content["shown"]}


def migrate_summary(content: Document) -> Document:
    return content | {
        "confirmation": [row if "kind" in row else _migrate_candidate(row) for row in content["confirmation"]]
    }


def _parse_group(label: str, epochs: float) -> Document:
    """Parse "search", "confirm", "refine, N epochs" or "N blocks", each optionally followed by ", narrowed"."""
    name, *suffixes = label.split(", ")
    group: Document = {"kind": name, "narrowing_count": suffixes.count("narrowed")}
    if name == "refine":
        return group | {"epochs": epochs}
    if name.endswith(" blocks"):
        blocks = name.removesuffix(" blocks")
        return group | {"kind": "deepen", "depth": [("trainable_blocks", blocks if blocks == "all" else int(blocks))]}
    return group


def _migrate_candidate(content: Document) -> Document:
    if kind := _CANDIDATE_KINDS.get(content["name"]):
        return content | {"kind": kind}
    return content | {"kind": "finalist", "source_trial": int(content["name"].removeprefix("trial "))}
