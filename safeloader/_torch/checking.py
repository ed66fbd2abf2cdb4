"""The private torch names that the check uses."""

from __future__ import annotations

from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper


def unwrap_datapipe(dataset: object) -> object:
    """A loader wraps a DataPipe in an object that hides from a pickler what the pipe holds."""
    if issubclass(type(dataset), _DataPipeSerializationWrapper):
        return vars(dataset)["_datapipe"]
    return dataset
