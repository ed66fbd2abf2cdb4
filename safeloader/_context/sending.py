"""In the parent: checks a process's job, and puts it into shared memory."""

from __future__ import annotations

import pickle
import weakref
from collections import defaultdict
from multiprocessing import process

from safeloader._check.startup import Inspector
from safeloader._context.process import Job
from safeloader._context.queues import Sealing
from safeloader._context.receiving import Manifest, WorkerPart
from safeloader._context.terms import Terms, terms_for
from safeloader._errors import warn
from safeloader._payload.spawning import AtStart, is_spawn_only
from safeloader._payload.store import PayloadCache
from safeloader._state.script import note_loader_use
from safeloader._torch import loading
from safeloader._torch.workers import WorkerCall, read_worker_call
from safeloader._transport.memory import SharedFile, collecting_files
from safeloader._workers.entry import AtSpawn
from safeloader._workers.relay import Announcer
from safeloader._workers.sender import PayloadSender

_inspectors: defaultdict[str, Inspector] = defaultdict(Inspector)  # by `pickling`
_announcer = Announcer()
# The workers of one iterator share their result queue, and so one pickle of the dataset.
_cargo_by_queue: weakref.WeakKeyDictionary[object, weakref.ref[_Cargo]] = (
    weakref.WeakKeyDictionary()
)


class _Cargo:
    """A checked pickle in shared memory, which any number of children can load."""

    def __init__(self, roots: dict[str, object], terms: Terms) -> None:
        note_loader_use(running=True)
        payload = _inspectors[terms.pickling].pack(
            roots, {}, pickling=terms.pickling, import_script=terms.import_script
        )
        for text in filter(_announcer.is_new, payload.warnings):
            warn(text)
        self.sender = PayloadSender(payload, PayloadCache(), None)
        self.at_start, self.definitions = payload.at_start, payload.definitions


class SpawnPayload:
    """The child can redeem `ticket` until `free_memory` is called, or this object is dropped."""

    def __init__(
        self, cargo: _Cargo, part: WorkerPart | None = None, own: list[object] | None = None
    ) -> None:
        delivery, at_start = cargo.sender.delivery, [*cargo.at_start, *(own or ())]
        with collecting_files() as attached:
            manifest = pickle.dumps(Manifest(delivery, part))
        file = SharedFile(len(manifest))
        file.write(0, memoryview(manifest))
        for queue in at_start:
            if isinstance(queue, Sealing):
                queue.meet_reader(delivery.script is not None, at_start)
        self.ticket: object = [file, *attached], AtSpawn({id(obj): obj for obj in at_start})
        self._memory: object = file, cargo
        self._definitions = cargo.definitions  # what the child has sent may refer to them

    def free_memory(self) -> None:
        self._memory = self.ticket = None


def consign(job: Job) -> SpawnPayload:
    """It raises `PicklabilityError` if the job cannot be sent."""
    worker = None if job.attributes else read_worker_call(*job.call)
    return _for_worker(job, worker) if worker else _for_any_target(job)


def _for_any_target(job: Job) -> SpawnPayload:
    target, args, kwargs = job.call
    keys = process.AuthenticationString  # type: ignore[attr-defined]
    args = tuple(AtStart(arg) if type(arg) is keys else arg for arg in args)  # a manager has one
    roots: dict[str, object] = {"target": target, "args": args, "kwargs": kwargs}
    roots |= {"type(process)": job.cls, "vars(process)": job.attributes}
    return SpawnPayload(_Cargo(roots, Terms("quiet")))


def _for_worker(job: Job, call: WorkerCall) -> SpawnPayload:
    known = _cargo_by_queue.get(call.results)
    if not (cargo := known and known()):
        roots = loading.roots(call.dataset, call.collate_fn, call.worker_init_fn)
        cargo = _Cargo(roots, terms_for(call.dataset))
        _cargo_by_queue[call.results] = weakref.ref(cargo)
    given = {name: value for name, value in call.rest.items() if is_spawn_only(type(value))}
    values = {name: value for name, value in call.rest.items() if name not in given}
    part = WorkerPart(
        cargo.sender.dumps((job.cls, job.call.target, values)),
        {name: id(value) for name, value in given.items()},
    )
    return SpawnPayload(cargo, part, [*given.values()])
