"""`safeloader.save`."""

from __future__ import annotations

import errno
import io
import os
import pickle
import types
from typing import IO, Any, cast

import numpy as np
import torch

from safeloader._device.walk import attributes
from safeloader._files.atomic import replacing
from safeloader._files.trimming import Trimmer

_PROTOCOL = 2  # the only one that torch.load reads by default


def save(obj: object, file: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write an ordinary `torch.save` file that opens on any machine.

    Tensors are saved detached and on the host, and views without the rest of their storage.
    Tied weights stay tied. `obj` is not changed.

    Args:
        obj: Anything that pickle can write.
        file: A path, which is replaced in one step once the data is on the disk, or a binary
            file object, which is written to and flushed.

    Raises:
        OSError: It could not be written, and any old file is unchanged. On Windows this is a
            `PermissionError` if another program keeps the old file open.

    Example:
        >>> safeloader.save({"model": model.state_dict(), "step": step}, "run.pt")
    """
    if isinstance(file, str | os.PathLike):
        path = os.fsdecode(file)
        try:
            with replacing(path) as stream:
                _write(obj, stream)
        except OSError as error:
            if error.errno is None:
                raise
            cause, _, fix = str(error.strerror).partition("\n")
            reason = f"{cause}; nothing was saved, and any old file is unchanged"
            reason += fix and f". {fix}"
            raise OSError(error.errno, reason, path) from error
    elif hasattr(file, "write") and not isinstance(file, io.TextIOBase):
        _write(obj, file)
    else:
        raise TypeError(
            f"save takes a path or a binary file object second, not {type(file).__name__}. "
            'Fix: call save(obj, file), and open files with "wb".'
        )


def _write(obj: object, stream: IO[bytes]) -> None:
    survey = _Survey()
    survey.dump(obj)
    trimmer = Trimmer(survey.tensors)

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or _pickles_its_data(value):
                return NotImplemented
            return _portable(value, trimmer).__reduce_ex__(_PROTOCOL)

    module = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
    sink = _Sink(stream)
    try:
        torch.save(obj, cast(IO[bytes], sink), pickle_module=module, pickle_protocol=_PROTOCOL)
    finally:
        trimmer.clear()  # a class lives until the next collection, and the copies should not
        if sink.failure is not None:
            raise sink.failure from None


def _portable(tensor: torch.Tensor, trimmer: Trimmer) -> torch.Tensor:
    if _is_dense(tensor):
        result = trimmer.trimmed(_plain(tensor))
        if type(tensor) is not torch.Tensor:
            result = result.as_subclass(type(tensor))
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor.detach().cpu() if tensor.requires_grad or not tensor.is_cpu else tensor
    else:
        # The parts of a sparse or nested tensor are dense, and are trimmed in their turn.
        result = tensor.detach() if tensor.is_meta else tensor.detach().cpu()
        if result.is_quantized and result.untyped_storage().nbytes() > result.nbytes:
            result = result.clone()
    for name, value in attributes(tensor).items():
        object.__setattr__(result, name, value)
    return result


def _pickles_its_data(tensor: torch.Tensor) -> bool:
    """Whether it is a Parameter, which pickles itself as its plain `data` and a flag."""
    return torch.nn.Parameter in type(tensor).__mro__


def _is_dense(tensor: torch.Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and tensor.device.type not in ("xla", "lazy")  # these have no storage
    )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor).detach()


class _Survey(pickle.Pickler):
    """A dry run that finds the tensors wherever pickle will."""

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=len), protocol=pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if _is_dense(value):
                self.tensors.append(_plain(value))
            return tuple, ()
        is_bulk = isinstance(value, np.ndarray) and not value.dtype.hasobject
        return (tuple, ()) if is_bulk or torch.is_storage(value) else NotImplemented


class _Sink:
    """Completes short writes, and keeps a failure, which torch would bury under its own."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.failure: BaseException | None = None

    def write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        try:
            while rest and self.failure is None:
                written: int | None = self._stream.write(rest)
                if written is None and not isinstance(self._stream, io.RawIOBase):
                    break  # a writer that reports no count takes everything
                if not written:
                    raise BlockingIOError(errno.EAGAIN, "the file object accepts no more data")
                rest = rest[written:]
        except BaseException as error:
            self.failure = error

    def flush(self) -> None:
        if self.failure is None and hasattr(self._stream, "flush"):
            self._stream.flush()
