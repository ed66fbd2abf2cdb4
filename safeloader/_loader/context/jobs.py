"""Brings the job of a `get_context` process to that process, through shared memory.

The parent calls `store_job`, and the child `receive`. A job is any function with its arguments. If
it is the worker loop of torch's loader or of a copy of it, the dataset is taken out of the
arguments, checked as `safeloader.DataLoader` would check it, and pickled once for all the workers
of that iterator.
"""

from __future__ import annotations

import functools
import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable
from multiprocessing import process
from typing import Any, NamedTuple, NoReturn

from safeloader._batches.messages import Call, Delivery, Job, SendOptions
from safeloader._batches.relay import Announcer
from safeloader._check.startup import Inspector
from safeloader._compat import loading
from safeloader._compat.loading import WorkerCall, read_worker_call, worker_arguments, wrapped
from safeloader._engine.delivery import PayloadSender
from safeloader._errors import warn
from safeloader._loader.context.queues import EagerQueue, Pickled, pickle_now
from safeloader._process.startup import AtSpawn
from safeloader._process.status import private_words
from safeloader._snapshot.handles.spawning import AtStart, given_at_start, is_spawn_only
from safeloader._snapshot.pickling.store import PayloadCache
from safeloader._snapshot.program.script import note_loader_use
from safeloader._transport.memory import MemoryMap, SharedFile, collect_files
from safeloader._worker.loading import DatasetLoader

_SCRIPT_FAILED = (
    "A worker could not import the main script: see the error above. Workers import its top level, "
    'as spawn does. Fix: move that line under `if __name__ == "__main__":`.'
)


class WorkerPart(NamedTuple):
    """What one worker of a loader gets, beside the dataset that all its workers get."""

    pickle: bytes  # the class of the process, its target, and the other arguments by name
    given: dict[str, int]  # the keys of the arguments that it was given as it started


class Header(NamedTuple):
    """The first thing that a child reads. `part` is None unless it is a loader's worker."""

    delivery: Delivery
    part: WorkerPart | None


def receive(files: list[SharedFile], given: bytes) -> Job:
    """Load the job in the child.

    The first file holds the `Header`, which refers to the other files.
    """
    delivery, part = pickle.loads(MemoryMap(files[0], private=True).buffer)
    loader = DatasetLoader(given, private_words())
    if part is not None:
        return _worker_job(loader, delivery, part)
    roots = loader.load(delivery)
    call = Call(roots["target"], roots["args"], roots["kwargs"])
    return Job(roots["type(process)"], roots["vars(process)"], call)


def _worker_job(loader: DatasetLoader, delivery: Delivery, part: WorkerPart) -> Job:
    """Load the job of a loader's worker.

    If that fails, the worker is given a `worker_init_fn` that raises the error, which torch passes
    on.
    """
    try:
        roots = loader.load(delivery)
        dataset, init = wrapped(roots["dataset"]), roots["worker_init_fn"]
        collate = functools.partial(_collate_and_pickle, roots["collate_fn"])
    except Exception as error:
        dataset = collate = None
        init = functools.partial(_fail, error, loader.sound)
    cls, target, rest = pickle.loads(part.pickle)
    rest.update({name: given_at_start(key) for name, key in part.given.items()})
    return Job(cls, {}, Call(target, (), worker_arguments(target, dataset, collate, init, rest)))


def _fail(error: Exception, script_is_sound: bool, _worker_id: int) -> NoReturn:
    """Raise the error from loading the dataset. This runs as the worker's `worker_init_fn`."""
    if script_is_sound:
        raise error
    raise RuntimeError(_SCRIPT_FAILED) from error


def _collate_and_pickle(collate_fn: Callable[[Any], Any], samples: Any) -> Pickled:
    """Collate a batch and pickle it at once.

    A batch that cannot be sent is then an error at its place in the epoch.
    """
    batch = collate_fn(samples)
    try:
        return pickle_now(batch)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        from safeloader._check.batches import explain_batch

        raise explain_batch(batch, samples, None, error, collate_fn) from None


_inspectors: defaultdict[str, Inspector] = defaultdict(Inspector)  # by `pickling`
_announcer = Announcer()
# The workers of one iterator share their result queue, and so one pickle of the dataset.
_pickle_by_queue: weakref.WeakKeyDictionary[object, weakref.ref[_SharedPickle]] = (
    weakref.WeakKeyDictionary()
)


class _SharedPickle:
    """A checked pickle in shared memory, which any number of children can load."""

    def __init__(self, roots: dict[str, object], options: SendOptions) -> None:
        note_loader_use(running=True)
        payload = _inspectors[options.pickling].pack(
            roots, {}, pickling=options.pickling, import_script=options.import_script
        )
        for text in filter(_announcer.is_new, payload.warnings):
            warn(text)
        self.sender = PayloadSender(payload, PayloadCache(), None)
        self.at_start, self.definitions = payload.at_start, payload.definitions


class SpawnPayload:
    """Keeps a job in shared memory until its process has ended.

    `handles` holds the arguments with which the child calls `receive`. They are invalid after
    `free_memory`.
    """

    def __init__(
        self, shared: _SharedPickle, part: WorkerPart | None = None, own: list[object] | None = None
    ) -> None:
        delivery, at_start = shared.sender.delivery, [*shared.at_start, *(own or ())]
        header, attached = collect_files(pickle.dumps, Header(delivery, part))
        file = SharedFile(len(header))
        file.write(0, memoryview(header))
        for queue in at_start:
            if isinstance(queue, EagerQueue):
                queue.add_reader(delivery.script is not None, at_start)
        self.handles: object = [file, *attached], AtSpawn({id(obj): obj for obj in at_start})
        self.is_for_worker = part is not None
        self._memory: object = file, shared
        self._definitions = shared.definitions  # what the child has sent may refer to them

    def free_memory(self) -> None:
        self._memory = self.handles = None


def store_job(job: Job) -> SpawnPayload:
    """Put a job into shared memory, or raise `PicklabilityError` if it cannot be sent."""
    worker = None if job.attributes else read_worker_call(*job.call)
    return _for_worker(job, worker) if worker else _for_any_target(job)


def _for_any_target(job: Job) -> SpawnPayload:
    """Store a job that is not a loader's worker loop. Its target and arguments make one pickle."""
    target, args, kwargs = job.call
    keys = process.AuthenticationString  # type: ignore[attr-defined]
    # A manager's process is given an authentication key, which can be sent only as a process
    # starts.
    args = tuple(AtStart(arg) if type(arg) is keys else arg for arg in args)
    roots: dict[str, object] = {"target": target, "args": args, "kwargs": kwargs}
    roots |= {"type(process)": job.cls, "vars(process)": job.attributes}
    return SpawnPayload(_SharedPickle(roots, SendOptions("quiet")))


def _for_worker(job: Job, call: WorkerCall) -> SpawnPayload:
    """Store the job of a loader's worker, reusing its iterator's pickle of the dataset."""
    known = _pickle_by_queue.get(call.results)
    if not (shared := known and known()):
        roots = loading.roots(call.dataset, call.collate_fn, call.worker_init_fn)
        shared = _SharedPickle(roots, getattr(call.results, "options", SendOptions()))
        _pickle_by_queue[call.results] = weakref.ref(shared)
    given = {name: value for name, value in call.rest.items() if is_spawn_only(type(value))}
    values = {name: value for name, value in call.rest.items() if name not in given}
    part = WorkerPart(
        shared.sender.dumps((job.cls, job.call.target, values)),
        {name: id(value) for name, value in given.items()},
    )
    return SpawnPayload(shared, part, [*given.values()])
