"""A CIFAR-style ResNet, trained from scratch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from raysweep.config.imports import pause_garbage_collection
from raysweep.config.objective import ProblemType
from raysweep.config.settings import optional_field, require_value
from raysweep.config.task import Precision, Task, require_image_source

if TYPE_CHECKING:
    from raysweep.config.progress import ProgressCallback
    from raysweep.tasks.resnet.loaded import LoadedResNetTask


@dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    learning_rate: float = 0.1
    optimizer: Literal["momentum", "adam", "rmsprop"] = "momentum"
    batch_size: int = 128
    momentum: float = 0.9
    """Adam ignores it."""
    weight_decay: float = 2e-4
    """Added to the gradient, except for BatchNorm and biases."""
    logit_adjustment: float | None = optional_field()
    """The multiple of the log class prior that the loss adds to the logits. None: searched if imbalanced."""
    epochs: float | None = optional_field()
    """The length of the trial. None: the experiment's `epochs`."""

    def check(self) -> None:
        require_value(self.learning_rate > 0, "learning_rate", self.learning_rate, "above 0")
        require_value(self.batch_size >= 2, "batch_size", self.batch_size, "2 or more")
        require_value(0 <= self.momentum < 1, "momentum", self.momentum, "from 0 to below 1")
        require_value(self.weight_decay >= 0, "weight_decay", self.weight_decay, "0 or more")


@dataclass(frozen=True, kw_only=True)
class ResNetTask(Task[ResNetConfig]):
    loaded_module_name: ClassVar[str | None] = "raysweep.tasks.resnet.loaded"
    runs_user_code: ClassVar[bool] = False

    depth: int = 32
    image_size: int = 32
    shift: int = 4
    """Training images are padded by this many reflected pixels and cropped at random."""
    flip: bool = True
    group: str | None = None
    """A column whose groups each stay in one split. None: one that is named like `patient_id`. "": no column."""
    problem_type: ProblemType | None = optional_field()
    """None infers it from the labels."""
    precision: Precision = "mixed"

    def __post_init__(self) -> None:
        require_value(self.depth >= 8 and self.depth % 6 == 2, "depth", self.depth, "6n + 2: 8, 14, 20, 32...")
        require_value(self.image_size >= 4, "image_size", self.image_size, "4 or more")
        require_value(0 <= self.shift < self.image_size, "shift", self.shift, "from 0 to below image_size")

    def load(
        self, data: str | None, *, defaults: ResNetConfig, seed: int, progress: "ProgressCallback"
    ) -> "LoadedResNetTask":
        with pause_garbage_collection():
            from raysweep.data.images.dataset import load_images
            from raysweep.data.images.decode import make_square_resize
            from raysweep.tasks.resnet.loaded import LoadedResNetTask

        images = load_images(
            require_image_source(data),
            resize=make_square_resize(self.image_size),
            seed=seed,
            group=self.group,
            problem_type=self.problem_type,
            progress=progress,
        )
        return LoadedResNetTask(self, images)
