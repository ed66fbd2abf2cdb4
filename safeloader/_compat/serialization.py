"""The private parts of torch's file formats and of Python's unpickler, on which `load` relies.

`load` reads torch's files with an unpickler of its own, so it has to know what is in them. torch
pickles a tensor as a call to a *rebuilder*, a private function such as
`torch._utils._rebuild_tensor_v2`, whose first argument is usually the tensor's storage. `load`
wraps some rebuilders, to choose the device and to check sizes. A *global* is pickle's word for a
class or function that a pickle refers to by name.

The names of rebuilders and the order of their arguments are written into users' files, so torch can
hardly change them. The other names here may change with any release of torch or Python.
"""

from __future__ import annotations

import _compat_pickle
import copyreg
import functools
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import _weights_only_unpickler

# ---- torch's formats ----

# A file in the format from before torch 1.6 starts with the pickles of these two numbers.
LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER
LEGACY_VERSION = torch.serialization.PROTOCOL_VERSION

# The full names of three globals for which the reader has functions of its own.
STORAGE_FROM_BYTES = "torch.storage._load_from_bytes"
REBUILD_SPARSE = "torch._utils._rebuild_sparse_tensor"
REBUILD_NESTED = "torch._utils._rebuild_nested_tensor"

# Makes an instance of a tensor subclass, from `(rebuilder, subclass, its arguments, state)`.
rebuild_subclass: Callable[..., Any] = torch._tensor._rebuild_from_type_v2
rebuild_nested: Callable[..., torch.Tensor] = torch._utils._rebuild_nested_tensor

# The rebuilders that are given a device, and the position of the device among their arguments.
_DEVICE_POSITIONS = {
    "_rebuild_wrapper_subclass": 6,
    "_rebuild_device_tensor_from_numpy": 2,
    "_rebuild_device_tensor_from_cpu_tensor": 2,
}


def tensor_globals() -> dict[str, Any]:
    """Return the globals that `torch.load(weights_only=True)` allows, by their full names.

    The old sparse classes, such as `torch.sparse.FloatTensor`, are left out. They do not check
    their indices, so a file could use them to reach memory outside a tensor.
    """
    allowed = _weights_only_unpickler._get_allowed_globals()
    return {name: value for name, value in allowed.items() if ".sparse." not in name}


def registered_globals() -> dict[str, Any]:
    """Return what the user gave to `torch.serialization.add_safe_globals`, by full name."""
    return dict(_weights_only_unpickler._get_user_allowed_globals())


def storage_kind(module: str, name: str) -> object | None:
    """Return a stand-in for a class of storage, or None if this global is not such a class.

    A file names a class such as `torch.cuda.FloatStorage` only to give a storage's dtype. The
    stand-in has that `dtype`, and cannot be called.
    """
    if module not in ("torch", "torch.cuda", "torch.storage") or not name.endswith("Storage"):
        return None
    try:
        return torch.serialization.StorageType("ByteStorage" if name == "UntypedStorage" else name)
    except KeyError:
        return None


def rebuilders_for(device: torch.device) -> dict[str, Callable[..., Any]]:
    """Return replacements, by full name, that build on `device` whatever device a file names.

    Most rebuilders make a tensor wherever its storage is, and need no replacement. These are for
    the few that take the device as an argument.
    """
    return {
        f"torch._utils.{name}": functools.partial(_rebuild_on, device, name)
        for name in _DEVICE_POSITIONS
    }


def dense_rebuilders(check: Callable[..., None]) -> dict[str, Callable[..., Any]]:
    """Return replacements, by full name, that check each dense tensor before they build it.

    They call `check(capacity, offset, sizes, strides)`, which should raise if the tensor reaches
    beyond its storage. `capacity` is the storage's length, and all four are counted in elements.
    """
    names = "_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"
    return {
        f"torch._utils.{name}": functools.partial(_rebuild_dense, check, name) for name in names
    }


def _rebuild_dense(check: Callable[..., None], name: str, storage: Any, *args: Any) -> Any:
    """Check a tensor's extent, and then call torch's rebuilder of this name."""
    dtype = args[5] if name.endswith("v3") else storage.dtype  # version 3 has a storage of bytes
    check(storage._untyped_storage.nbytes() // dtype.itemsize, *args[:3])
    return getattr(torch._utils, name)(storage, *args)


def _rebuild_on(device: torch.device, name: str, *args: Any) -> Any:
    """Call torch's rebuilder of this name, with `device` in place of the file's device."""
    position = _DEVICE_POSITIONS[name]
    return getattr(torch._utils, name)(*args[:position], device, *args[position + 1 :])


# ---- Python's pickles ----

# Protocols 0 and 1 make an instance by calling `reconstruct`, which they know by this full name.
RECONSTRUCTOR = "copyreg._reconstructor"
reconstruct: Callable[..., Any] = vars(copyreg)["_reconstructor"]

ZONE_CONSTRUCTOR = "_unpickle"  # the method of ZoneInfo that a time zone's pickle calls


def modern_name(module: str, name: str) -> tuple[str, str]:
    """Return the module and name by which Python 3 knows a global of Python 2.

    For example, `__builtin__.xrange` becomes `builtins.range`. Even Python 3 writes the old names
    with protocols 0 to 2. Any other name is returned unchanged.
    """
    renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    return _compat_pickle.NAME_MAPPING.get((module, name), renamed)


class PythonUnpickler(pickle._Unpickler):
    """The standard library's unpickler that is written in Python, with public names for its hooks.

    It is slower than the usual one in C, but a subclass can change what any opcode does. To do so,
    the subclass copies `dispatch` and replaces entries, or overrides `decode` or `instantiate`.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)  # methods, by opcode
    encoding: str
    stack: list[Any]  # the objects that were pushed since the last open MARK
    metastack: list[list[Any]]  # the stacks below each open MARK
    memo: dict[int, Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]  # closes the last MARK, and gives what was pushed since

    def decode(self, data: bytes) -> str:
        """Turn the bytes of a Python 2 `str` into text."""
        return data.decode(self.encoding)

    def instantiate(self, cls: Any, args: tuple[Any, ...]) -> None:
        """Make the instance that an INST or OBJ opcode asks for, and push it onto the stack."""
        vars(pickle._Unpickler)["_instantiate"](self, cls, args)

    def get_extension(self, code: int) -> None:
        """Push the global of this `copyreg` code, past the cache that all unpicklers share."""
        self.stack.append(self.find_class(*vars(copyreg)["_inverted_registry"][code]))

    # The base class calls these two private methods, which lead to the public ones above.

    def _decode_string(self, value: bytes) -> str:
        return self.decode(value)

    def _instantiate(self, klass: Any, args: list[Any]) -> None:
        self.instantiate(klass, tuple(args))
