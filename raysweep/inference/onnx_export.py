"""Converting an exported model to ONNX, with a check against PyTorch."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from raysweep.config.errors import SweepError, get_first_line
from raysweep.config.version import VERSION
from raysweep.inference.exported_model import ModelSource, open_exported_model
from raysweep.inference.onnx_graphs import InferenceGraph, build_inference_graph

REQUIRED_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
OPSET_VERSION = 20
MAX_DIFFERENCE = 1e-3
MAX_WEIGHT_BYTES = 2**31 - 2**24
"""A protobuf message is limited to 2 GiB."""
TRACED_BATCH_SIZE = 2
CHECKED_BATCH_SIZES = (1, 5)


class OnnxModel(NamedTuple):
    content: bytes
    max_difference: float
    """The largest difference from PyTorch's probabilities or, as a fraction of their range, from its values."""


def convert_to_onnx(source: ModelSource) -> OnnxModel:
    """Return the serialized model. Raise `SweepError` unless ONNX Runtime reproduces PyTorch's outputs."""
    if missing := [name for name in REQUIRED_PACKAGES if find_spec(name) is None]:
        raise SweepError(f"ONNX export needs raysweep's onnx extra. Install it with: pip install {' '.join(missing)}")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime's official builds upload usage events.
    with open_exported_model(source) as exported:
        graph = build_inference_graph(exported)
    is_regression = exported.spec.is_regression
    model = _trace_graph(graph, "value" if is_regression else "probabilities")
    metadata = {
        "problem_type": exported.spec.problem_type,
        "classes": json.dumps(exported.spec.classes),
        "preprocessing": json.dumps(graph.preprocessing),
    }
    model.producer_name, model.producer_version = "raysweep", VERSION
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()
    difference = _measure_difference(content, graph, is_relative=is_regression)
    if not difference <= MAX_DIFFERENCE:
        raise SweepError(
            f"ONNX Runtime's outputs differ from PyTorch's by {difference:.2g}, more than {MAX_DIFFERENCE:g}. "
            "No file was written."
        )
    return OnnxModel(content, difference)


def _trace_graph(graph: InferenceGraph, output_name: str) -> Any:
    """Return the `onnx.ModelProto` of `graph`."""
    if (size := sum(tensor.nbytes for tensor in graph.module.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise SweepError(f"The model's weights have {size / 2**30:.1f} GiB, but an ONNX file is limited to 2 GiB.")
    inputs = graph.sample_inputs(TRACED_BATCH_SIZE)
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                graph.module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=[output_name],
                dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = get_first_line(error.__cause__ or error)
        raise SweepError(f"PyTorch can't convert this architecture to ONNX: {reason}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # These hold stack traces, with this machine's paths.
    return model


@contextmanager
def _silence_exporter() -> Iterator[None]:
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)


def _measure_difference(content: bytes, graph: InferenceGraph, *, is_relative: bool) -> float:
    import onnxruntime

    batches = [graph.sample_inputs(batch_size) for batch_size in CHECKED_BATCH_SIZES]
    with torch.no_grad():
        expected = np.concatenate([graph.module(*batch.values()).numpy() for batch in batches])
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        feeds = ({name: tensor.numpy() for name, tensor in batch.items()} for batch in batches)
        actual = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise SweepError(f"ONNX Runtime can't run the converted model: {get_first_line(error)}") from error
    if actual.shape != expected.shape:
        return np.inf
    # The second term is for nearly constant values, whose range is within a few hundred rounding errors.
    scale = np.ptp(expected) + 1e4 * np.spacing(np.abs(expected).max()) if is_relative else 1
    return float(np.abs(actual - expected).max() / scale)
