"""Copies the tensors of one batch to a device, on whichever stream is current."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from safeloader._device.walk import UNHANDLED, Rebuilder, holds_tensor, shallow_copy, tensors_in
from safeloader._torch.cuda import requested_device


class Copier(Rebuilder):
    """`rebuild(batch)` gives the batch on the device. `made` then lists what was put there."""

    def __init__(self, device: torch.device, pin: bool) -> None:
        super().__init__()
        self.device = device
        self.made: list[torch.Tensor] = []
        self._pin = pin
        self._pinned: dict[int, torch.Tensor] = {}

    def replace(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, torch.Tensor):
            if value.is_meta or value.device == self.device:
                return value
            return self._tensor(value) if _is_ordinary(cls) else self._by_its_own_to(value)
        moves, pins = _moves_itself(value), callable(getattr(cls, "pin_memory", None))
        if not moves and not (pins and self._pin):
            return UNHANDLED
        # These methods often work in place, and with no workers the object may be the dataset's.
        value = value if isinstance(value, tuple) else shallow_copy(value)
        if pins and self._pin:
            value = self._call(value, value.pin_memory)
        return self._by_its_own_to(value) if moves else self.take_apart(value)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """A pinned copy that nobody else can write to while the device reads it."""
        if not self._pin or not tensor.is_cpu or tensor.is_quantized or id(tensor) in self._pinned:
            return tensor
        if tensor.layout is torch.strided and not tensor.is_nested:
            # Unlike pin_memory(), this closes gaps, which would force a pageable copy later.
            copy = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        else:
            copy = tensor.pin_memory()
        self._pinned[id(copy)] = copy
        return copy

    def sent(self, tensor: torch.Tensor) -> torch.Tensor:
        moved = self.pinned(tensor).to(self.device, non_blocking=self._pin)
        self.made.append(moved)
        return moved

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        cls = type(tensor)
        if cls is torch.Tensor:
            moved = self.sent(tensor)
        else:
            moved = self.sent(tensor.as_subclass(torch.Tensor)).as_subclass(cls)
        self._done[id(tensor)] = tensor, moved
        self.carry_attributes(tensor, moved)
        return moved

    def _by_its_own_to(self, value: Any) -> Any:
        options = {"non_blocking": self._pin} if "non_blocking" in _parameters(value.to) else {}
        moved = self._call(value, lambda: value.to(self.device, **options))
        self.made += tensors_in(moved)
        return moved

    def _call(self, value: Any, method: Callable[[], Any]) -> Any:
        with _Redirect(self):
            result = method()
        return value if result is None else result


class _Redirect(TorchFunctionMode):
    """Makes the copies inside an object's own method pinned and asynchronous, as ours are."""

    def __init__(self, copier: Copier) -> None:
        super().__init__()
        self._copier = copier

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is torch.Tensor and args[0].is_cpu:
            if func is torch.Tensor.pin_memory:
                return self._copier.pinned(args[0])
            if func is torch.Tensor.to and self._is_ours(requested_device(args[1:], kwargs)):
                args = (self._copier.sent(args[0]), *args[1:])
        return func(*args, **kwargs)

    def _is_ours(self, device: torch.device | None) -> bool:
        return device in (self._copier.device, torch.device(self._copier.device.type))


def _is_ordinary(cls: type[torch.Tensor]) -> bool:
    """Whether a tensor of this class is just its elements and attributes."""
    return cls.to is torch.Tensor.to and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _moves_itself(value: object) -> bool:
    """Whether it has a `to` that is about devices. That of a physical quantity is about units."""
    method = getattr(type(value), "to", None)
    return callable(method) and (
        any(name.startswith("dev") for name in _parameters(method)) or holds_tensor(value)
    )


def _parameters(method: Callable[..., Any]) -> Iterable[str]:
    try:
        return inspect.signature(method).parameters
    except ValueError:  # written in C
        return ()
