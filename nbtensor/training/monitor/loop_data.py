"""What the findings need to know of the data that a loop has told `live` about."""

from typing import Any

import numpy as np

from nbtensor.data.batching import is_columns
from nbtensor.data.checks import Columns, as_columns
from nbtensor.data.matching import source_of
from nbtensor.training.feeds import spaced_rows
from nbtensor.training.monitor.data_checks import DataFacts, columns_in, overlap_of, scales_of
from nbtensor.training.predicting import names_in

_ROWS, _ELEMENTS = 256, 1 << 16


def facts_of(data: Any, validation: Any) -> DataFacts:
    if data is None:
        raise TypeError("live: validation is compared with the training data, so pass data= too.")
    training = _columns("data", data)
    overlap = (
        None if validation is None else overlap_of(training, _columns("validation", validation))
    )
    names, classes = names_in(data)
    return DataFacts(scales_of(spaced_rows(training, _ROWS, _ELEMENTS)[0], names), overlap, classes)


def _columns(name: str, data: Any) -> Columns:
    """The inputs, and last the targets, for which row numbers stand in if there are none."""
    source = source_of(data)
    source = getattr(getattr(source, "dataset", source), "tensors", source)  # of PyTorch
    parts = [source] if hasattr(source, "shape") else source
    if is_columns(parts):
        arrays = [x.detach().cpu() if hasattr(x, "is_cuda") else x for x in parts]
        columns = as_columns(arrays, f"live: {name}")
    elif not (columns := columns_in(source) or []):
        raise TypeError(
            f"live: {name} is a {type(data).__name__}, whose rows cannot be read without running "
            "its code. Pass arrays, as (X, y)."
        )
    return columns if len(columns) > 1 else [*columns, np.arange(len(columns[0]))]
