from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny import load_task, make_checkpoint, make_trainer
from torch.nn import functional

from raysweep import SweepError, ViTConfig, ViTTask
from raysweep.data.device_cache import CPU
from raysweep.models.backbones.tokens import sample_token_indices

CONFIG = ViTConfig(learning_rate=3e-3, batch_size=8)


@pytest.fixture
def float32_task(tiny_vit):
    return ViTTask(checkpoint=tiny_vit, precision="float32", augment=False)


def preprocess_with_transformers(loaded_task, checkpoint, shapes, split, indices):
    """Return the images as preprocessed by transformers itself."""
    files = [shapes / loaded_task.images.names[row] for row in loaded_task.images.splits[split][indices]]
    processor = transformers.AutoImageProcessor.from_pretrained(checkpoint)
    return processor([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("blocks", [1, 2, "all"])
def test_logits_and_gradients_match_the_transformers_model(float32_task, shapes, blocks):
    config = replace(CONFIG, trainable_blocks=blocks, keep_tokens=1.0)
    loaded_task, indices = load_task(float32_task, shapes, config), np.arange(0, 48, 5)
    model = loaded_task.build_model(config).train()
    reference = transformers.ViTForImageClassification.from_pretrained(float32_task.checkpoint, num_labels=3).train()
    model.parts[-1].load_state_dict(reference.classifier.state_dict())  # A zero head would block all gradients.

    inputs, labels = loaded_task.get_batch(config, "train", indices, CPU)
    actual, expected = (
        model(*inputs),
        reference(preprocess_with_transformers(loaded_task, float32_task.checkpoint, shapes, "train", indices)).logits,
    )
    for logits in (actual, expected):
        functional.cross_entropy(logits, labels).backward()

    tolerance = 1e-5 if blocks == "all" else 1e-3  # The trunk's output is stored as float16.
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    compared_count = 0
    for name, parameter in model.parts.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        expected_gradient = reference.get_parameter(model.source_names[name]).grad
        torch.testing.assert_close(gradient, expected_gradient, atol=tolerance, rtol=0)
        compared_count += 1
    assert compared_count == {1: 20, 2: 36, "all": len(list(reference.parameters()))}[blocks]


@pytest.mark.parametrize("architecture", ["vit", "dinov2"])
def test_attention_in_bfloat16_training_matches_the_fused_kernel(architecture, shapes, tmp_path, monkeypatch):
    config = replace(CONFIG, trainable_blocks="all")
    loaded_task = load_task(ViTTask(checkpoint=make_checkpoint(tmp_path, architecture)), shapes, config)
    attention = next(module for module in loaded_task.build_model(config).modules() if hasattr(module, "q_proj"))
    tokens = torch.randn(2, 9, attention.q_proj.in_features, generator=torch.Generator().manual_seed(0))

    def compute_output_and_gradient():
        with torch.autocast("cpu", torch.bfloat16):
            output = attention(tokens)[0].float()
        return output, *torch.autograd.grad(output.square().sum(), attention.q_proj.weight)

    attention.eval()
    fused = compute_output_and_gradient()
    attention.train()
    monkeypatch.delattr(functional, "scaled_dot_product_attention")
    for actual, expected in zip(compute_output_and_gradient(), fused, strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()


def test_full_fine_tuning_matches_the_losses_of_the_transformers_trainer(float32_task, shapes, tmp_path):
    config = replace(CONFIG, trainable_blocks="all", weight_decay=0.3, learning_rate=1e-3)
    loaded_task, seen_indices = load_task(float32_task, shapes, config), []
    get_batch = loaded_task.get_batch
    loaded_task.get_batch = lambda *arguments: seen_indices.extend(arguments[2]) or get_batch(*arguments)
    trainer = make_trainer(loaded_task, config, epochs=3)
    trainer.train_until(trainer.total_steps)

    model = transformers.ViTForImageClassification.from_pretrained(float32_task.checkpoint, num_labels=3)
    for parameter in model.classifier.parameters():
        torch.nn.init.zeros_(parameter)
    pixels = preprocess_with_transformers(loaded_task, float32_task.checkpoint, shapes, "train", seen_indices)
    labels = loaded_task.images.labels[loaded_task.images.splits["train"][seen_indices]].tolist()
    arguments = transformers.TrainingArguments(
        tmp_path,
        learning_rate=1e-3,
        weight_decay=0.3,
        warmup_steps=0.1,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    examples = [{"pixel_values": image, "labels": label} for image, label in zip(pixels, labels, strict=True)]
    reference_trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    reference_trainer.train()

    expected = [entry["loss"] for entry in reference_trainer.state.log_history if "loss" in entry]
    assert len(expected) == 18
    assert expected[-1] < 0.95 * expected[0]
    assert [loss.item() for loss in trainer.losses] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("token_count", "keep_tokens", "expected_count"),
    [(197, None, 50), (197, 0.5, 99), (577, None, 145), (65, None, 50)],
)
def test_token_dropping_keeps_the_class_token(token_count, keep_tokens, expected_count):
    indices = sample_token_indices(4, token_count, keep_tokens=keep_tokens, prefix_token_count=1)
    assert indices.shape == (4, expected_count)
    assert not indices[:, 0].any()
    assert all(len(set(row.tolist())) == expected_count for row in indices)
    assert not torch.equal(indices[0], indices[1])


def test_more_blocks_than_the_checkpoint_has_are_rejected(float32_task, shapes):
    with pytest.raises(SweepError, match="trainable_blocks is 4, but the checkpoint has 3"):
        load_task(float32_task, shapes, replace(CONFIG, trainable_blocks=4))
