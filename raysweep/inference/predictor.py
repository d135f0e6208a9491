"""Batch prediction with an exported model that is loaded once."""

from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch

from raysweep.config.errors import SweepError
from raysweep.config.settings import require_value
from raysweep.inference.exported_model import ModelSource, open_exported_model
from raysweep.inference.images import ImageModel
from raysweep.inference.tables import TableModel

LABEL_SEPARATOR = ";"
PROBABILITY_DECIMALS = 6


class LoadedModel(Protocol):
    def predict_rows(self, inputs: Any) -> tuple[list[str], np.ndarray]:
        """Return each example's name, and its float64 result of `convert_outputs`, which is NaN if it is unreadable."""


class Predictor:
    """Loads the model of a run, or a model directory, and applies it to any number of inputs.

    Image models take files, directories, PIL images, arrays, tensors, a DataFrame with a column of those, or an
    iterable of those. Tabular models take files, DataFrames, arrays, dicts or an iterable of those.

    `device` defaults to the GPU if there is one. `batch_size` defaults to a size that suits the device and the model.
    """

    classes: list[str]
    """The class names in the order of the model's outputs. Empty for regression."""
    problem_type: str
    """One of "classification", "multilabel" and "regression"."""

    def __init__(
        self, model: ModelSource, *, device: str | torch.device | None = None, batch_size: int | None = None
    ) -> None:
        is_valid_size = batch_size is None or (isinstance(batch_size, int) and batch_size >= 1)
        require_value(is_valid_size, "batch_size", batch_size, "an integer of 1 or more")
        self.device = select_device(device)
        with open_exported_model(model) as exported:
            self.classes, self.problem_type = list(exported.spec.classes), exported.spec.problem_type
            model_class = TableModel if exported.kind == "tabular" else ImageModel
            self._model: LoadedModel = model_class(exported, self.device, batch_size)

    def predict(self, inputs: Any, *, all_probabilities: bool = False) -> pd.DataFrame:
        """Return one row per example, with the columns input, label and probability, or for regression input and value.

        A multi-label model has no probability column. Its label joins the classes with a probability above 0.5.
        `all_probabilities` adds the column probability_CLASS for each class.
        """
        if all_probabilities:
            self._require_classes()
        names, values = self._model.predict_rows(inputs)
        columns: dict[str, Any] = {"input": pd.array(names, dtype="str")}
        if self.problem_type == "regression":
            return pd.DataFrame(columns | {"value": values})
        columns["label"] = self._select_labels(values)
        probabilities = values.round(PROBABILITY_DECIMALS)
        if self.problem_type == "classification":
            columns["probability"] = probabilities.max(1)
        if all_probabilities:
            columns |= {f"probability_{name}": probabilities[:, index] for index, name in enumerate(self.classes)}
        return pd.DataFrame(columns)

    def predict_proba(self, inputs: Any) -> pd.DataFrame:
        """Return the probabilities with one column per class, indexed by the input column of `predict`."""
        self._require_classes()
        names, probabilities = self._model.predict_rows(inputs)
        return pd.DataFrame(probabilities, index=pd.Index(names, dtype="str", name="input"), columns=self.classes)

    def _select_labels(self, probabilities: np.ndarray) -> pd.Series:
        classes = np.array(self.classes, dtype=object)
        if self.problem_type == "multilabel":
            labels: Any = [LABEL_SEPARATOR.join(classes[row]) for row in probabilities > 0.5]
        else:
            labels = classes[probabilities.argmax(1)]
        return pd.Series(labels, dtype="str").mask(np.isnan(probabilities).any(1))

    def _require_classes(self) -> None:
        if self.problem_type == "regression":
            raise SweepError(
                "This is a regression model, so it has no class probabilities. Predict its values instead."
            )


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`, which must exist. None selects the GPU if there is one."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name is None:
        return torch.device("cuda" if gpu_count else "cpu")
    names = ["cpu", *(["cuda"] if gpu_count else []), *(f"cuda:{index}" for index in range(gpu_count))]
    require_value(str(name) in names, "device", str(name), f"one of this machine's devices ({', '.join(names)})")
    return torch.device(name)
