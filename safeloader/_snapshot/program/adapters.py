"""Carries the set-up of well-known libraries, such as gin, Hydra and Pillow, to workers.

This file knows where each of these libraries keeps its set-up, so that is sent no matter which
calls made it. It holds three kinds of knowledge:

- `variables` lists a library's variables that are sent with the trainer's state.
- `registrations` and `late_registrations` list calls by which a worker repeats the set-up.
- `reducer_for` pickles the objects that plain pickle would refuse or copy only in part.

No library is imported here unless the trainer has imported it.
"""

from __future__ import annotations

import copyreg
import importlib
import re
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from safeloader._compat import loading
from safeloader._inspection.graph import Reduction
from safeloader._inspection.ownership import is_mock
from safeloader._inspection.parts import ABSENT, attributes_of, set_attributes
from safeloader._snapshot.handles import databases
from safeloader._snapshot.pickling.making import at_epochs_end
from safeloader._snapshot.program import loguru_relay
from safeloader._user_code import is_user_callable, namespace_of

# Each entry is a module, the path of a variable in it, and the functions that fail if they are
# called a second time. If worker code calls such a function, the worker keeps its own value of the
# variable, so that the call succeeds.
_VARIABLES: list[tuple[str, str, tuple[str, ...]]] = [
    ("gin.config", "_CONFIG", ()),
    ("gin.config", "_CONSTANTS", ("constant", "constants_from_enum")),
    ("gin.config", "_SCOPE_MANAGER", ()),
    ("mmengine.logging.message_hub", "MessageHub._instance_dict", ()),
    ("mmengine.registry.default_scope", "DefaultScope._instance_dict", ()),
    ("monai.data.meta_obj", "_TRACK_META", ()),
    (
        "omegaconf.basecontainer",
        "BaseContainer._resolvers",
        ("register_new_resolver", "register_resolver"),
    ),
    ("torchvision", "_image_backend", ()),
    ("torchvision.tv_tensors._torch_function_helpers", "_TORCHFUNCTION_SUBCLASS", ()),
]
# This file carries the set-up of these libraries, so `places.py` need not search their functions
# for the variables that they use.
COVERED = frozenset({"gin", "hydra", "loguru", "omegaconf", "PIL"})
_PILLOW_TABLES = ("OPEN", "SAVE", "SAVE_ALL", "MIME", "EXTENSION", "DECODERS", "ENCODERS")


class Registration(NamedTuple):
    """One step of set-up, which a worker repeats by calling `apply(*arguments)`.

    `name` is what a warning calls the step if it fails.
    """

    name: str
    apply: Callable[..., object]
    arguments: tuple[Any, ...]


def variables(libraries: frozenset[str]) -> Iterator[tuple[Any, str, tuple[str, ...]]]:
    """Yield the entries of `_VARIABLES` that belong to these libraries and exist in this process.

    Each comes as the module or class that holds the variable, the variable's name, and the names of
    the library's functions that fail if they are called a second time.
    """
    for module, path, once in _VARIABLES:
        owner = sys.modules.get(module) if module.partition(".")[0] in libraries else None
        cls, _, name = path.rpartition(".")
        owner = namespace_of(owner).get(cls) if cls else owner
        if owner is not None and name in vars(owner):
            yield owner, name, once


def by_getter(owner: Any, setter: str) -> Registration | None:
    """Make a registration that repeats a compiled setter, with the value that its getter returns.

    For example, `cv2.setNumThreads` is repeated with the result of `cv2.getNumThreads()`. The
    getter of `set_x` may be named `get_x` or `x`. Return None if there is no getter, or if it does
    not give a number or a string.
    """
    getters = [setter.replace("set", "get", 1), setter.replace("Set", "Get", 1), setter[4:]]
    getters.append(setter[3:4].lower() + setter[4:])
    for getter in getters if setter[1:3] == "et" else ():
        if getter != setter and getter in dir(owner):
            try:
                value = getattr(owner, getter)()
            except Exception:
                return None
            if isinstance(value, (int, float, str)):
                return Registration(setter, _set_by_pair, (owner, getter, setter, value))
    return None


def by_attribute(obj: object, name: str, value: object) -> Registration:
    """Make a registration that sets an attribute of a compiled object."""
    return Registration(name, _set_by_attribute, (obj, name, value))


def _set_by_attribute(obj: object, name: str, value: object) -> None:
    at_epochs_end(setattr, obj, name, getattr(obj, name))
    setattr(obj, name, value)


def _set_by_pair(owner: object, getter: str, setter: str, value: object) -> None:
    """In a worker, call the setter unless the value is already right. Undo that after the epoch."""
    if (before := getattr(owner, getter)()) != value:
        at_epochs_end(getattr(owner, setter), before)
        getattr(owner, setter)(value)


def registrations() -> Iterator[Registration]:
    """Yield the set-up that is repeated in workers whether or not they are seen to use its library.

    Examples are a collate function for a new type, and a Pillow plugin.
    """
    for entry in loading.added_collate_functions().items():
        yield Registration("default_collate_fn_map", _add_collate_function, entry)
    for allowed in torch.serialization.get_safe_globals():  # torch's own entries are left out
        definition = allowed[0] if isinstance(allowed, tuple) else allowed
        package = str(getattr(definition, "__module__", "")).partition(".")[0]
        is_error = isinstance(definition, type) and issubclass(definition, BaseException)
        if package not in ("torch", "traceback") and not (is_error and package == "builtins"):
            yield Registration("torch.serialization.add_safe_globals", _allow, (allowed,))
    if image := sys.modules.get("PIL.Image"):
        yield from _pillow_plugins(image)
    if "h5py" in sys.modules and "hdf5plugin" in sys.modules:
        yield Registration("hdf5plugin", importlib.import_module, ("hdf5plugin",))
    if any(sqlite_types := databases.users_types()):
        yield Registration("sqlite3.register_adapter", databases.register_types, sqlite_types)
    if "loguru" in sys.modules:
        yield Registration("loguru", loguru_relay.send_records, loguru_relay.receive_records())
    # A dataset limits a sample's time by an alarm. Any other signal is meant for the trainer.
    if sys.platform != "win32" and is_user_callable(handler := signal.getsignal(signal.SIGALRM)):
        yield Registration("the SIGALRM handler", _handle_signal, (signal.SIGALRM, handler))


def late_registrations(libraries: frozenset[str]) -> Iterator[Registration]:
    """Yield the set-up that is repeated only for `libraries`, which workers are seen to use."""
    # OmegaConf reads Hydra's configuration too, to resolve `${hydra:...}`.
    uses_hydra = not libraries.isdisjoint(("hydra", "omegaconf"))
    module = sys.modules.get("hydra.core.hydra_config") if uses_hydra else None
    if module and module.HydraConfig.initialized():
        holder = module.HydraConfig
        yield Registration("HydraConfig", _set_hydra_config, (holder, holder.instance().cfg))
    if "gin" in libraries:  # a worker has imported the script's functions under another name
        yield Registration("gin", _alias_gin_bindings, ())
    if "rasterio" in libraries and (module := sys.modules.get("rasterio.env")) and module.hasenv():
        yield Registration("rasterio.Env", _enter_rasterio_env, (module.getenv(),))


def _handle_signal(number: int, handler: Any) -> None:
    at_epochs_end(signal.signal, number, signal.signal(number, handler))


def _enter(context: Any) -> None:
    """Enter a context manager, and leave it when the epoch ends."""
    context.__enter__()
    at_epochs_end(context.__exit__, None, None, None)


def _enter_rasterio_env(options: dict[str, Any]) -> None:
    module = importlib.import_module("rasterio.env")
    _enter(module.Env())
    module.setenv(**options)


def _alias_gin_bindings() -> None:
    """Copy gin's bindings for `__main__.f` to `__mp_main__.f`, which is its name in a worker."""
    bindings = importlib.import_module("gin.config")._CONFIG
    for (scope, selector), values in [*bindings.items()]:
        if selector.startswith("__main__."):
            _set_item(bindings, (scope, selector.replace("__main__", "__mp_main__", 1)), values)


def _set_hydra_config(holder: Any, config: object) -> None:
    _set_by_attribute(holder.instance(), "cfg", config)


def _set_item(table: dict[Any, Any], key: object, value: object) -> None:
    """Set `table[key]` until the epoch ends."""
    before = table.get(key, ABSENT)
    at_epochs_end(lambda: table.pop(key, None) if before is ABSENT else table.update({key: before}))
    table[key] = value


def _add_collate_function(cls: type, function: object) -> None:
    _set_item(loading.collate_fn_map, cls, function)


def _allow(definition: Any) -> None:
    """Add a class or function to the safe globals of `torch.load`, until the epoch ends."""
    if definition not in torch.serialization.get_safe_globals():
        _enter(torch.serialization.safe_globals([definition]))


def _pillow_plugins(image: Any) -> Iterator[Registration]:
    """Yield a registration for each entry that a third-party plugin has in Pillow's tables.

    Pillow's own formats and codecs are left out, since a worker loads them on demand.
    """
    formats = set()
    for name in _PILLOW_TABLES:
        for key, value in [*getattr(image, name).items()]:
            code = value[0] if type(value) is tuple else value
            if type(code) is str:
                foreign = key in formats or code in formats
            elif foreign := not str(getattr(code, "__module__", "")).startswith("PIL."):
                formats.add(key)
            if foreign:
                yield Registration(f"PIL.Image.{name}", _add_to_pillow, (key, value, name))


def _add_to_pillow(key: str, value: object, table: str) -> None:
    image = importlib.import_module("PIL.Image")
    if table == "OPEN":
        image.init()  # or a built-in plugin, loaded later, could overwrite this entry
        if key not in image.ID:
            image.ID.append(key)
            at_epochs_end(image.ID.remove, key)
    _set_item(getattr(image, table), key, value)


def reducer_for(cls: type) -> Callable[[Any], Reduction | None] | None:
    """A reducer for a library's class whose own pickle would lose something, or None."""
    return _reduce_mock if is_mock(cls) else _REDUCERS.get(f"{cls.__module__}.{cls.__name__}")


def _reduce_mock(mock: Any) -> Reduction:
    """Reduce a mock to its configuration, such as its return value, side effect and child mocks.

    The calls that it has recorded are not sent.
    """
    own, module = attributes_of(mock), sys.modules["unittest.mock"]
    real = own.get("_mock_delegate") or mock  # `autospec` keeps the answers on a function
    options = {"name": own["_mock_name"], "wraps": own["_mock_wraps"], "spec": own["_mock_methods"]}
    children = own["_mock_children"].items()
    state = {name: x for name, x in children if is_mock(type(x)) and not name.startswith("__")}
    state |= {name: x for name, x in own.items() if not name.startswith(("_", "method_calls"))}
    special = [(name, x) for name, x in vars(type(mock)).items() if is_mock(type(x))]
    state |= {name: x for name, x in special if name.startswith("__")}
    result = own["_mock_return_value"] if real is mock else real.return_value
    state |= {} if result is module.DEFAULT else {"return_value": result}
    state |= {"side_effect": real.side_effect}
    return _mock, (type(mock).__mro__[1].__name__, options), state, None, None, _set_up_mock


def _mock(kind: str, options: dict[str, Any]) -> Any:
    return getattr(importlib.import_module("unittest.mock"), kind)(**options)


def _set_up_mock(mock: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(mock, name, value)


def _reduce_molecule(molecule: Any) -> Reduction:
    """Reduce an RDKit molecule with all its properties, and its coordinates at full precision."""
    options = sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions
    data = molecule.ToBinary(options.AllProps | options.CoordsAsDouble)
    return _molecule, (type(molecule), data), dict(vars(molecule)), None, None, set_attributes


def _molecule(cls: type, data: bytes) -> object:
    molecule = importlib.import_module("rdkit.Chem").Mol(data)
    return molecule if type(molecule) is cls else cls(molecule)


def _reduce_vocabulary(vocabulary: Any) -> Reduction:
    """Reduce a spaCy vocabulary with the flags of its words, such as `is_stop`."""
    reduction: Any = copyreg.dispatch_table[type(vocabulary)](vocabulary)
    flags = sorted((word.orth_, word.flags) for word in vocabulary)
    return *reduction, flags, None, None, _set_flags


def _set_flags(vocabulary: Any, flags: list[tuple[str, int]]) -> None:
    for text, value in flags:
        vocabulary[text].flags = value


def _reduce_count(count: Any) -> Reduction | None:
    """Reduce an `itertools.count` of integers, which only shows its position in its text."""
    numbers = re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(count))
    return numbers and (type(count), tuple(int(x) for x in numbers.groups() if x))


def _reduce_weak(mapping: weakref.WeakKeyDictionary[Any, Any]) -> Reduction:
    return type(mapping), (), [*mapping.items()], None, None, _fill_weak


def _fill_weak(mapping: weakref.WeakKeyDictionary[Any, Any], items: list[tuple[Any, Any]]) -> None:
    """Fill a weak dictionary, and keep its entries alive until the epoch ends.

    The objects that keep them alive in the trainer may not have been sent to the worker.
    """
    mapping.update(items)
    at_epochs_end(items.clear)


_REDUCERS: dict[str, Callable[[Any], Reduction | None]] = {
    "itertools.count": _reduce_count,
    "loguru._logger.Core": loguru_relay.reduce_core,
    "rdkit.Chem.rdchem.Mol": _reduce_molecule,
    "rdkit.Chem.rdchem.RWMol": _reduce_molecule,
    "spacy.vocab.Vocab": _reduce_vocabulary,
    "weakref.WeakKeyDictionary": _reduce_weak,
    "weakref.WeakValueDictionary": _reduce_weak,
}
