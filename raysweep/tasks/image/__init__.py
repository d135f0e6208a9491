"""Fine-tuning a pretrained image model from transformers, by default a ViT."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

from raysweep.config.domains import Choice
from raysweep.config.imports import pause_garbage_collection
from raysweep.config.objective import ProblemType
from raysweep.config.progress import ProgressCallback, ignore_progress
from raysweep.config.settings import optional_field, require_value
from raysweep.config.task import Precision, Task, require_image_source
from raysweep.tasks.image.auto_checkpoints import AUTO, AUTO_CHECKPOINTS, PUBLISHED_CHECKPOINT, find_download_bytes

if TYPE_CHECKING:
    from raysweep.tasks.image.loaded import LoadedViTTask


@dataclass(frozen=True, kw_only=True)
class ViTConfig:
    learning_rate: float = 5e-5
    batch_size: int = 8
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    warmup: float = 0.1
    """The fraction of all steps over which the learning rate increases."""
    trainable_blocks: int | Literal["all"] = 1
    """The number of final blocks to train. "all" trains the embeddings too."""
    keep_tokens: float | None = None
    """The fraction of patch tokens used in training. None: a quarter (at least 49), or all if no block is frozen."""
    logit_adjustment: float | None = optional_field()
    """The multiple of the log class prior that the loss adds to the logits. None: searched if imbalanced."""
    epochs: float | None = optional_field()
    """The length of the trial. None: the experiment's `epochs`."""
    checkpoint: str | None = optional_field()
    """Overrides the task's `checkpoint`. The values of a `choice` are compared before the search, preferred first."""

    def check(self) -> None:
        blocks, fraction = self.trainable_blocks, self.keep_tokens
        require_value(self.learning_rate > 0, "learning_rate", self.learning_rate, "above 0")
        require_value(self.batch_size >= 1, "batch_size", self.batch_size, "1 or more")
        require_value(self.weight_decay >= 0, "weight_decay", self.weight_decay, "0 or more")
        require_value(0 <= self.label_smoothing < 1, "label_smoothing", self.label_smoothing, "from 0 to below 1")
        require_value(0 <= self.warmup <= 1, "warmup", self.warmup, "from 0 to 1")
        require_value(blocks == "all" or blocks >= 1, "trainable_blocks", blocks, "1 or more, or all")
        require_value(fraction is None or 0 < fraction <= 1, "keep_tokens", fraction, "above 0 and at most 1")


@dataclass(frozen=True, kw_only=True)
class ViTTask(Task[ViTConfig]):
    model_field: ClassVar[str | None] = "checkpoint"
    searchable_settings: ClassVar[tuple[str, ...]] = ("checkpoint",)
    loaded_module_name: ClassVar[str | None] = "raysweep.tasks.image.loaded"
    runs_user_code: ClassVar[bool] = False

    checkpoint: str = PUBLISHED_CHECKPOINT
    """A Hub id, a local directory, a `choice` of those, or "auto" for a built-in list."""
    image_size: int | None = None
    """None uses the checkpoint's input size."""
    augment: bool = True
    """Random resized crop, flip and sharpening. Applies only if no block is frozen, as activations are cached."""
    group: str | None = None
    """A column whose groups each stay in one split. None: one that is named like `patient_id`. "": no column."""
    problem_type: ProblemType | None = optional_field()
    """None infers it from the labels."""
    precision: Precision = "mixed"
    trunk_quantization: Literal["int8"] | None = optional_field()
    """Approximates the frozen blocks for training images, where they would run in float32 on an x86 CPU."""

    def __post_init__(self) -> None:
        require_value(self.image_size is None or self.image_size >= 1, "image_size", self.image_size, "1 or more")
        quantization = self.trunk_quantization
        require_value(quantization in (None, "int8"), "trunk_quantization", quantization, "int8 or none")
        names = self.list_checkpoints()
        is_valid = (
            names and all(isinstance(name, str) and name != AUTO for name in names) and len({*names}) == len(names)
        )
        require_value(
            bool(is_valid), "checkpoint", self.checkpoint, "auto, a Hub id, a directory or a choice of the last two"
        )

    @property
    def selects_checkpoint(self) -> bool:
        return self.list_checkpoints() != [self.checkpoint]

    def list_checkpoints(self) -> list[str]:
        """Return the candidates in order of preference."""
        declared: Any = self.checkpoint
        if isinstance(declared, Choice):
            return cast(list[str], list(declared.values))
        return list(AUTO_CHECKPOINTS) if declared == AUTO else [declared]

    def describe_downloads(self) -> str | None:
        from raysweep.report.formatting import format_bytes

        names = self.list_checkpoints() if self.selects_checkpoint else []
        sizes = {name: find_download_bytes(name, is_pinned=self.checkpoint == AUTO) for name in names}
        downloads = [f"{name} ({format_bytes(size)})" for name, size in sizes.items() if size]
        return f"Checkpoints to download, each only if the run uses it: {', '.join(downloads)}." if downloads else None

    def load(self, data: str | None, *, defaults: ViTConfig, seed: int, progress: ProgressCallback) -> "LoadedViTTask":
        from raysweep.data.images.dataset import read_images
        from raysweep.data.images.sources import open_source

        # The data is listed first, so that an invalid --data is reported before any slow import or download.
        source = require_image_source(data)
        with open_source(source, progress, self.group) as listing:
            with pause_garbage_collection():
                from raysweep.tasks.image.checkpoint_loader import CheckpointLoader
                from raysweep.tasks.image.loaded import LoadedViTTask

            open_listing = partial(open_source, source, ignore_progress, self.group)
            loader = CheckpointLoader(settings=self, defaults=defaults, open_listing=open_listing)
            checkpoint = loader.load_first_usable()
            resize = checkpoint.backbone.preprocessing.make_resize()
            images = read_images(
                listing,
                source,
                resize=resize,
                seed=seed,
                group=self.group,
                problem_type=self.problem_type,
                progress=progress,
            )
        return LoadedViTTask(images, checkpoint, loader)
