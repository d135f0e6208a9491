"""Fine-tuning with `transformers.Trainer`, configured to match raysweep.

Both use a zero-initialized head, 10% warm-up, linear decay, 16-bit arithmetic on the same devices, and the published
augmentation only if all blocks are trained. Images are decoded once per process.
"""

import json
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torchvision.io import decode_image
from torchvision.transforms import v2

from raysweep.data.device_cache import CPU
from raysweep.models.precision import get_half_dtype, make_autocast

CHECKPOINT = "google/vit-base-patch16-224-in21k"
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
CPU_BATCH_SIZE = 8
EVALUATION_BATCH_SIZE = CPU_BATCH_SIZE if DEVICE == CPU else 64
NORMALIZATION = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3)]
RESIZE_TRANSFORM = v2.Compose([v2.Resize((224, 224)), *NORMALIZATION])
AUGMENT_TRANSFORM = v2.Compose(
    [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandomAdjustSharpness(5), *NORMALIZATION]
)


class ImageDataset(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, directory: Path) -> None:
        self.classes = sorted(path.name for path in directory.iterdir() if path.is_dir())
        files = sorted(directory.glob("*/*.jpg"))
        self.pixels = [decode_image(str(file), mode="RGB") for file in files]
        self.labels = [self.classes.index(file.parent.name) for file in files]
        self.transform = AUGMENT_TRANSFORM if directory.name == "train" else RESIZE_TRANSFORM

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"pixel_values": self.transform(self.pixels[index]), "labels": self.labels[index]}


load_dataset = cache(ImageDataset)


def create_model(classes: list[str], *, frozen: bool = False, checkpoint: str = CHECKPOINT) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.ViTForImageClassification.from_pretrained(checkpoint, id2label=dict(enumerate(classes)))
    for parameter in model.classifier.parameters():
        torch.nn.init.zeros_(parameter)
    if frozen:
        for module in (model.vit.embeddings, *model.vit.layers[:-1]):
            module.requires_grad_(False)
    return model


def build_training_arguments(config: Mapping[str, Any], device: torch.device, **overrides: Any) -> Any:
    dtype = get_half_dtype(device)
    return transformers.TrainingArguments(
        output_dir=tempfile.gettempdir(),
        learning_rate=config["learning_rate"],
        weight_decay=config["weight_decay"],
        per_device_train_batch_size=config["batch_size"],
        per_device_eval_batch_size=EVALUATION_BATCH_SIZE,
        warmup_steps=0.1,
        use_cpu=device == CPU,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **{"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16} | overrides,
    )


class EvaluationRecorder(transformers.TrainerCallback):
    """Writes each evaluation to `directory`, with the trainable tensors if it is the trial's best so far."""

    def __init__(self, directory: Path, should_continue: Callable[[int, float], bool]) -> None:
        self.directory, self.should_continue = directory, should_continue
        self.best_accuracy, self.start_time = -1.0, 0.0

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.start_time = time.time()

    def on_evaluate(self, _: Any, state: Any, control: Any, *, metrics: Any, model: Any, **__: Any) -> None:
        name, accuracy = uuid.uuid4().hex, metrics["eval_accuracy"]
        evaluation = {
            "time": time.time(),
            "accuracy": accuracy,
            "loss": metrics["eval_loss"],
            "train_seconds": time.time() - self.start_time - metrics["eval_runtime"],
            "validation_seconds": metrics["eval_runtime"],
        }
        if accuracy >= self.best_accuracy:
            self.best_accuracy = accuracy
            weights = {key: tensor.detach() for key, tensor in model.named_parameters() if tensor.requires_grad}
            torch.save(weights, self.directory / f"{name}.pt")
        (self.directory / f"{name}.json").write_text(json.dumps(evaluation))
        control.should_training_stop |= not self.should_continue(round(state.epoch), accuracy)


def train_model(
    config: Mapping[str, Any],
    data: Path,
    *,
    frozen: bool,
    epochs: int,
    loader_worker_count: int,
    callback: transformers.TrainerCallback,
) -> None:
    if frozen:
        load_dataset(data / "train").transform = RESIZE_TRANSFORM
    trainer = transformers.Trainer(
        model=create_model(load_dataset(data / "train").classes, frozen=frozen),
        args=build_training_arguments(
            config,
            DEVICE,
            num_train_epochs=epochs,
            eval_strategy="epoch",
            dataloader_num_workers=loader_worker_count,
            dataloader_persistent_workers=loader_worker_count > 0,
        ),
        train_dataset=load_dataset(data / "train"),
        eval_dataset=load_dataset(data / "validation"),
        compute_metrics=lambda result: {"accuracy": float((result.predictions.argmax(1) == result.label_ids).mean())},
        callbacks=[callback],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def load_best_model(directory: Path, classes: list[str]) -> tuple[Any, list[dict[str, float]]]:
    """Return the model of the best evaluation in `directory`, and all the evaluations."""
    evaluations = {file.with_suffix(".pt"): json.loads(file.read_text()) for file in directory.glob("*.json")}
    model = create_model(classes)
    best = max(evaluations, key=lambda file: (evaluations[file]["accuracy"], -evaluations[file]["loss"]))
    model.load_state_dict(torch.load(best, map_location=CPU), strict=False)
    return model, list(evaluations.values())


@contextmanager
def use_evaluation_mode(model: Any) -> Iterator[None]:
    model.to(DEVICE).eval()
    with torch.no_grad(), make_autocast(DEVICE, get_half_dtype(DEVICE)):
        yield


def iter_batches(split: ImageDataset) -> Iterator[Tensor]:
    return (batch["pixel_values"].to(DEVICE) for batch in torch.utils.data.DataLoader(split, EVALUATION_BATCH_SIZE))


def compute_logits(model: Any, split: ImageDataset) -> Tensor:
    with use_evaluation_mode(model):
        return torch.cat([model(pixels).logits.float() for pixels in iter_batches(split)]).cpu()
