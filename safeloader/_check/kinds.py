"""The kinds of finding: what each is called, why it is a problem, and what to do about it.

To add a kind, define it here, list its types in `_TYPE_NAMES`, and add its row to the table in
`docs/checking.md`. Types are known by their names, so no library is imported to recognise its
objects. A kind only words a failure. Whether an object is refused is up to the pickler.
"""

from __future__ import annotations

import inspect
import sys
import types
from typing import Any, NamedTuple

import torch

from safeloader._check.picklers import LookupFailsOnLoad, Refusal, is_on_device
from safeloader._inspection.graph import class_attribute, per_class


class Kind(NamedTuple):
    """The texts for one kind of finding."""

    name: str  # the public `Finding.kind`, which must never change
    headline: str  # `{}` stands for the name of the object's type, or of the definition
    reason: str  # `{}` stands for the error, or for the values that differ
    fix: str


_BY_NAME = "pickle finds {} by name, and "
LAMBDA = Kind(
    "lambda",
    "a lambda",
    _BY_NAME.format("functions") + "a lambda has none.",
    "define it with `def` at module level, or use functools.partial.",
)
LOCAL_FUNCTION = Kind(
    "local-function",
    "the local function {}",
    _BY_NAME.format("functions") + "this name exists only inside another function.",
    "move it to module level, and pass what it captures with functools.partial.",
)
LOCAL_CLASS = Kind(
    "local-class",
    "the local class {}",
    _BY_NAME.format("classes") + "this name exists only inside a function.",
    "move the class to module level.",
)
WRONG_NAME = Kind(
    "wrong-name",
    "{}, which its name does not lead to",
    _BY_NAME.format("functions and classes") + "this name is missing or now means something else.",
    "define it at module level, under the name that it is used by.",
)
REDEFINED = WRONG_NAME._replace(
    headline="{}, which has since been defined again",
    reason=_BY_NAME.format("functions and classes") + "this name now means the newer definition.",
    fix="build the object again, so that it has the newer definition. If both definitions are "
    "needed, give them different names.",
)
GENERATOR = Kind(
    "generator",
    "a {}",
    "A running function cannot be copied to another process.",
    "keep a list, or keep the function and call it in __iter__.",
)


def _handle(name: str, what: str, step: str, headline: str = "an open {}") -> Kind:
    """Make the kind for a handle on a file. `step` opens the file again from its path."""
    reason = f"{what} belongs to the process that opened it."
    return Kind(name, headline, reason, f"keep the path, and {step} on first use in __getitem__.")


OPEN_FILE = _handle("open-file", "An open file", "open the file", "an open file ({})")
H5PY = _handle("h5py", "An HDF5 handle", "open the h5py.File")
LMDB = _handle("lmdb", "An LMDB handle", "call lmdb.open(path, readonly=True)")
SQLITE = _handle("sqlite", "A connection", "connect")
ARCHIVE = _handle("zip", "An open archive", "open the archive")
MMAP = _handle("mmap", "A mapping", "map the file", "a memory map ({})")
SOCKET = Kind(
    "socket",
    "a {}",
    "Workers that shared one connection would mix up each other's replies.",
    "keep the address, and connect on first use in __getitem__.",
)
LOCK = Kind(
    "lock",
    "a lock ({})",
    "It guards the threads of one process, and means nothing in another.",
    "create it on first use, or share a safeloader.get_context().Lock() between processes.",
)
THREAD = Kind(
    "thread",
    "a {}",
    "Threads, and what they use to talk, cannot leave their process.",
    "keep it out of what workers get, or create it on first use in the worker.",
)
PROCESS = Kind(
    "process",
    "a {}",
    "Only the process that started other processes can control them.",
    "keep it out of what workers get, or close it and delete the attribute once it is done.",
)
SUMMARY_WRITER = Kind(
    "summary-writer",
    "a TensorBoard SummaryWriter",
    "It writes through a thread and an open file of this process.",
    "keep the writer out of what workers get: return the values, and log them in the loop.",
)
FORK_CONTEXT = Kind(
    "fork-context",
    "a {} from the fork context",
    "Its lock has no name, so only a forked process can reach it. safeloader gives it a new one, "
    "unless it is in use, as a queue is after its first put(), or a forked process shares it.",
    "make it from the spawn context, as in safeloader.get_context().Value(...) or .Lock().",
)
NON_LEAF = Kind(
    "non-leaf-tensor",
    "a tensor that was not detached",
    "It is part of an autograd graph, which cannot cross processes.",
    "store tensor.detach(), or compute it under torch.no_grad().",
)
CUDA_TENSOR = Kind(
    "cuda-tensor",
    "a tensor on {}",
    "Workers do not use the device: safeloader gives them a copy on the host.",
    "store tensor.cpu(), and move batches with safeloader.DataLoader(device=...).",
)
MODULE = Kind(
    "module",
    "the module {}",
    "pickle does not carry modules.",
    "import it where it is used, or keep its name and call importlib.import_module.",
)
DICT_VIEW = Kind(
    "dict-view",
    "a view of a dict ({})",
    "pickle does not carry views.",
    "store list(view), or the dict itself.",
)
WEAK_REFERENCE = Kind(
    "weak-reference",
    "a weak reference ({})",
    "It points into the memory of this process.",
    "hold the object itself, or leave the reference out in __getstate__.",
)
MATCH = Kind(
    "regex-match",
    "a {}",
    "pickle does not carry the result of a search.",
    "keep what you need from it, such as match.group() or match.span().",
)
GETATTR = Kind(
    "getattr-wrapper",
    "a {}, whose __getattr__ fails while it is being loaded",
    "pickle looks up __setstate__ on an empty instance, before any attribute exists.",
    'start __getattr__ with `if name.startswith("__"): raise AttributeError(name)`.',
)
TOO_DEEP = Kind(
    "too-deep",
    "a {} that is nested too deeply",
    "pickle recurses once for each link, and ran out of stack.",
    "keep the items in a flat list, and link them by index.",
)
OTHER = Kind(
    "other",
    "a {}",
    "Pickling it raised {}",
    "create it on first use in the worker, or leave it out in __getstate__.",
)

# Only a probe finds the following kinds.
WORKER_ERROR = Kind(
    "worker-error",
    "it can be pickled, but fails in a worker",
    "The worker reported {}",
    "repeat in worker_init_fn whatever the main process set up inside a library. If a class has "
    "__reduce__, __getstate__ or __setstate__, check that they give back all that it needs.",
)
SAMPLE_ERROR = Kind(
    "sample-error",
    "it cannot be read, in a worker or in the main process",
    "The worker reported {}",
    "correct the dataset; the same error comes with num_workers=0.",
)
CUDA_IN_WORKER = WORKER_ERROR._replace(
    reason="It uses CUDA, for which each worker would need a context of its own on the GPU.",
    fix="work on the CPU in workers. Move the batches in the training loop, or pass "
    'device="cuda" to safeloader.DataLoader.',
)
DIFFERENT_SAMPLE = Kind(
    "different-sample",
    "the worker's sample differs from the main process's",
    "Under one seed, the main process got {} and the worker got {}.",
    "look for what a new process lacks (a library's state, what __getstate__ drops, hash() of a "
    "string), and store it on the dataset or set it in worker_init_fn.",
)

DEFINITIONS = (LAMBDA, LOCAL_FUNCTION, LOCAL_CLASS, WRONG_NAME, REDEFINED)
HANDLES = (OPEN_FILE, H5PY, LMDB, SQLITE, ARCHIVE, MMAP, LOCK)  # safeloader carries most of these
# The kinds whose fix is to make the object on first use.
MADE_ON_FIRST_USE = (*HANDLES, SOCKET, THREAD, OTHER)

# Each name is a top-level package and a class, without the modules between. Subclasses match too.
_TYPE_NAMES = {
    GENERATOR: "builtins.generator builtins.coroutine builtins.async_generator",
    OPEN_FILE: "_io._IOBase tempfile._TemporaryFileWrapper codecs.StreamReaderWriter "
    "pyarrow.ParquetFile pyarrow.NativeFile soundfile.SoundFile rasterio.DatasetBase",
    H5PY: "h5py.HLObject h5py.ObjectID h5py.AttributeManager",
    LMDB: "lmdb.Environment lmdb.Transaction lmdb.Cursor lmdb._Database "
    "builtins.Environment builtins.Transaction builtins.Cursor builtins._Database",
    SQLITE: "sqlite3.Connection sqlite3.Cursor",
    ARCHIVE: "zipfile.ZipFile tarfile.TarFile numpy.NpzFile",
    MMAP: "mmap.mmap",
    SOCKET: "_socket.socket",
    LOCK: "_thread.lock _thread.RLock threading.Condition threading.Semaphore threading.Event "
    "threading.Barrier",
    THREAD: "threading.Thread _thread._local queue.Queue _queue.SimpleQueue "
    "concurrent.ThreadPoolExecutor concurrent.Future",
    PROCESS: "multiprocessing.Pool multiprocessing.BaseProcess multiprocessing.BaseManager "
    "subprocess.Popen concurrent.ProcessPoolExecutor",
    SUMMARY_WRITER: "torch.SummaryWriter tensorboardX.SummaryWriter",
    FORK_CONTEXT: "multiprocessing.SemLock multiprocessing.SynchronizedBase multiprocessing.Queue "
    "multiprocessing.SimpleQueue multiprocessing.Event multiprocessing.Condition",
    MODULE: "builtins.module",
    DICT_VIEW: "builtins.dict_keys builtins.dict_values builtins.dict_items builtins.mappingproxy",
    WEAK_REFERENCE: "weakref.ReferenceType weakref.ProxyType weakref.CallableProxyType "
    "builtins.weakref weakref.WeakValueDictionary weakref.WeakKeyDictionary",
    MATCH: "re.Match",
    OTHER: "ctypes.CDLL torch.ScriptModule",
}
_BY_TYPE_NAME = {name: kind for kind, names in _TYPE_NAMES.items() for name in names.split()}


@per_class
def of_type(cls: type) -> Kind | None:
    """Return the kind that `_TYPE_NAMES` gives this class or one of its bases, or else None.

    Users know such an object as a whole, so a report names a `Thread` and not the lock inside it.
    """
    for base in cls.__mro__:
        name = f"{str(base.__module__).partition('.')[0]}.{base.__name__}"
        if name == "multiprocessing.Barrier":  # it derives from threading's
            return FORK_CONTEXT
        if name in _BY_TYPE_NAME:
            return _BY_TYPE_NAME[name]
    return None


def of_offender(obj: Any, error: Refusal) -> Kind:
    """The kind of an object that the pickler refused."""
    cls = type(obj)
    if type(obj) is types.FunctionType:
        if obj.__code__.co_name == "<lambda>":
            return LAMBDA
        return LOCAL_FUNCTION if "<locals>" in obj.__qualname__ else _misnamed(obj)
    if issubclass(cls, type):
        return LOCAL_CLASS if "<locals>" in definition_name(obj) else _misnamed(obj)
    if cls is types.MethodType:
        return WRONG_NAME
    if issubclass(cls, torch.Tensor):
        if is_on_device(obj):
            return CUDA_TENSOR
        return OTHER if obj.is_leaf else NON_LEAF
    if known := of_type(cls):
        return known
    if error.cls is LookupFailsOnLoad:
        return GETATTR
    if class_attribute(cls, "cache_info") is not None:  # an lru_cache, pickled by name
        return LOCAL_FUNCTION if "<" in definition_name(obj) else _misnamed(obj)
    return OTHER


def _misnamed(definition: Any) -> Kind:
    """The kind of a function or class that its name does not lead to.

    It is `REDEFINED` if the name leads to a namesake, as after a reload or a cell's second run.
    """
    name, found = definition_name(definition), sys.modules.get(definition.__module__)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    is_namesake = type(found) is type(definition) and definition_name(found) == name
    # A decorator's wrapper has the name too, but there is no newer definition to change to.
    return REDEFINED if is_namesake and not hasattr(found, "__wrapped__") else WRONG_NAME


def definition_name(definition: object) -> str:
    """The qualified name of a function or a class, or "?" for an object that has none."""
    return str(getattr(definition, "__qualname__", "?"))


def type_name(cls: type) -> str:
    """The name of a class as users write it: `h5py.File`, and not `h5py._hl.files.File`."""
    module = str(cls.__module__)
    if module == "builtins" and of_type(cls) is LMDB:
        return f"lmdb.{cls.__name__}"
    if module == "_thread":
        return f"threading.{cls.__name__.replace('lock', 'Lock').lstrip('_')}"
    if module in ("builtins", "__main__", "__mp_main__"):
        return cls.__name__
    package = module.lstrip("_").partition("._")[0]
    return f"{package}.{cls.__name__}"
