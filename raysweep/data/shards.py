"""Assignment of Parquet files to splits, by a dataset card or by name. Distinct splits are never merged."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from raysweep.config.errors import SweepError, get_first_line
from raysweep.data.split_names import SPLITS, list_split_words, parse_split_name
from raysweep.report.formatting import format_list

CARD_NAME = "README.md"

_SHARD_SUFFIX_PATTERN = re.compile(r"-\d+-of-\d+.*")
_PART_NUMBER_PATTERN = re.compile(r"(^|[-_. ]?)((part|shard|chunk|batch)[-_. ]?)?\d+[-_. ]?", re.IGNORECASE)


def assign_file_splits(names: Sequence[str], source: str, card_path: Path | None = None) -> dict[str, str]:
    """Return the split of each file that belongs to train, validation or test of the default configuration."""
    files_by_name = _read_card_splits(card_path, names, source) if card_path else {}
    if not files_by_name and len(names) == 1:
        return {names[0]: "train"}
    files_by_name = files_by_name or _group_by_split_name(names, source)
    if len(files_by_name) == 1 and not list_split_words(next(iter(files_by_name))):
        return dict.fromkeys(next(iter(files_by_name.values())), "train")

    file_splits: dict[str, str] = {}
    for split in SPLITS:
        candidates = (
            [name for name in files_by_name if name.lower() == split]
            or [name for name in files_by_name if parse_split_name(name) == split]
            or [name for name in files_by_name if list_split_words(name) == [split]]
        )
        if split == "train":
            candidates = candidates or [name for name in files_by_name if "train" in list_split_words(name)]
            if not candidates:
                raise SweepError(f"{source} has no Parquet file for the train split. Name one train.parquet.")
            if len(candidates) > 1:
                raise SweepError(
                    f"{source} has several training splits: {format_list(candidates)}. "
                    "Pass a local directory with one of them to --data."
                )
        if len(candidates) == 1:
            file_splits |= dict.fromkeys(files_by_name[candidates[0]], split)
    return file_splits


def _group_by_split_name(names: Sequence[str], source: str) -> dict[str, list[str]]:
    """Return the files by the source's own name for their split, such as "train" or "test_ood"."""
    files_by_name: dict[str, list[str]] = defaultdict(list)
    subsets = set()
    for name in names:
        path = PurePosixPath(name)
        directories = [part for part in path.parent.parts if list_split_words(part)]
        stem, is_sharded = _SHARD_SUFFIX_PATTERN.subn("", path.stem)
        if not is_sharded:
            stem = _PART_NUMBER_PATTERN.sub("", stem) if list_split_words(stem) else ""
        has_split_directory = directories and (parse_split_name(directories[-1]) or not list_split_words(stem))
        split_name = directories[-1] if has_split_directory else stem
        files_by_name[split_name].append(name)
        if list_split_words(split_name):
            subsets.add("/".join(part for part in path.parent.parts if part != split_name) or ".")
    if len(subsets) > 1:
        raise SweepError(
            f"{source} contains several sets of Parquet files: {format_list(sorted(subsets))}. "
            "Pass a local directory with one of them to --data."
        )
    return files_by_name


def _read_card_splits(card_path: Path, names: Sequence[str], source: str) -> dict[str, list[str]]:
    """Return the files by split name according to the `configs` of a dataset card. It is empty if there are none."""
    # Deferred: the imports take about a second.
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData, metadata_load

    def match_files(config: dict[str, Any]) -> dict[str, list[str]]:
        directory = PurePosixPath(config.get("data_dir") or "")
        if not config.get("data_files"):
            return _group_by_split_name(
                [name for name in names if PurePosixPath(name).is_relative_to(directory)], source
            )
        files_by_name = {}
        for split_name, patterns in sanitize_patterns(config["data_files"]).items():
            expression = re.compile("|".join(glob_translate(str(directory / pattern)) for pattern in patterns))
            if matches := list(filter(expression.match, names)):
                files_by_name[split_name] = matches
        return files_by_name

    try:
        card_data = DatasetCardData(configs=(metadata_load(card_path) or {}).get("configs"))
        configs = MetadataConfigs.from_dataset_card_data(card_data)
        default_name = configs.get_default_config_name()
    except Exception as error:  # The YAML parser and the validation in `datasets` raise many exception types.
        raise SweepError(f"Can't read the configs in {CARD_NAME} of {source}: {get_first_line(error)}") from error
    if default_name and (files_by_name := match_files(configs[default_name])):
        return files_by_name
    # A local copy may have the files of only one configuration.
    present_configs = {name: files for name, config in configs.items() if (files := match_files(config))}
    if len(present_configs) > 1:
        raise SweepError(
            f"{source} has several configurations and no default: {format_list(list(present_configs))}. "
            "Pass a local directory with one of them to --data."
        )
    return next(iter(present_configs.values()), {})
