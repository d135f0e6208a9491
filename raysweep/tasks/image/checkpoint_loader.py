"""Loading the checkpoints that a `ViTTask` may select."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from huggingface_hub import metadata_load

from raysweep.config.errors import SweepError
from raysweep.data.images.listing import ImageListing
from raysweep.models.backbones.checkpoint import CachedCheckpoint, load_checkpoint
from raysweep.tasks.image import ViTConfig, ViTTask
from raysweep.tasks.image.auto_checkpoints import AUTO, AUTO_CHECKPOINTS, fetch_pinned_checkpoint, find_cached_file


@dataclass(kw_only=True)
class CheckpointLoader:
    settings: ViTTask
    defaults: ViTConfig
    open_listing: Callable[[], AbstractContextManager[ImageListing]]
    """Reopens the data, for a checkpoint that resizes images differently."""
    first_name: str = ""
    """The result of `load_first_usable`."""
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def is_pinned(self) -> bool:
        return self.settings.checkpoint == AUTO

    @property
    def is_unresolved(self) -> bool:
        """Whether the select step chooses the checkpoint."""
        return self.settings.selects_checkpoint and self.defaults.checkpoint is None

    def list_names(self) -> list[str]:
        """A configuration from a finished selection names its checkpoint, which is then the only one."""
        return [self.defaults.checkpoint] if self.defaults.checkpoint else self.settings.list_checkpoints()

    def load_checkpoint(self, name: str) -> CachedCheckpoint:
        """Raise `SweepError` if `name` can't be fetched or trained as `defaults` specifies."""
        if name in self.errors:
            raise SweepError(self.errors[name])
        try:
            source = fetch_pinned_checkpoint(name) if self.is_pinned else name
            checkpoint = load_checkpoint(source, self.settings.image_size)
            checkpoint.backbone.count_frozen_blocks(self.defaults.trainable_blocks)
        except SweepError as error:
            self.errors[name] = str(error)
            raise
        return checkpoint

    def load_first_usable(self) -> CachedCheckpoint:
        names = self.list_names()
        for name in names:
            try:
                self.first_name = name
                return self.load_checkpoint(name)
            except SweepError:
                if len(names) == 1:
                    raise
        raise SweepError("\n".join(["No checkpoint is usable.", *(f"{name}: {self.errors[name]}" for name in names)]))

    def find_license(self, name: str) -> str | None:
        """Return the license of a pinned checkpoint, or that in a local copy of the model card."""
        if self.is_pinned:
            return AUTO_CHECKPOINTS[name].license
        if card_path := find_cached_file(name, "README.md"):
            with suppress(Exception):  # The YAML parser raises many exception types.
                return str((metadata_load(card_path) or {})["license"])
        return None
