"""Choosing a device, finding the tensors of a batch, and the staging thread. No GPU is needed."""

import gc
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from batch_shapes import SHAPES, Image, MovesInPlace

from safeloader._device import Stager, resolve_device
from safeloader._device.routes import Route, Staged
from safeloader._device.stager import AHEAD, Ticket, _Line

META = torch.device("meta")


def test_devices_that_are_there():
    assert resolve_device(None) is None
    assert resolve_device("cpu") == resolve_device(torch.device("cpu")) == torch.device("cpu")
    assert resolve_device("meta") == META
    best = resolve_device("auto")
    assert best.index is None and (best.type != "cpu") == torch.accelerator.is_available()


@pytest.mark.parametrize(
    ("device", "error"),
    [
        ("gpu", ValueError),
        ("cuda:-1", ValueError),
        (True, TypeError),
        (["cuda"], TypeError),
        ("cuda:99", RuntimeError),
        ("xla", RuntimeError),
        ("hip", RuntimeError),
    ],
)
def test_devices_that_are_not(device, error):
    with pytest.raises(error, match=r'test_device.py:\d+: device=.*Fix: .*"auto"'):
        resolve_device(device)


@pytest.mark.parametrize(("put", "get"), SHAPES.values(), ids=SHAPES)
def test_tensors_move_wherever_they_sit(put, get):
    batch = put(torch.arange(4))
    moved = Stager(META, False).move(batch)
    assert type(moved) is type(batch) and get(moved).is_meta
    assert get(batch).tolist() == [0, 1, 2, 3]


def test_an_object_decides_what_it_keeps_on_the_host():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    own, packed = Stager(META, False).move([MovesInPlace(torch.ones(1)), packed])
    assert own.lengths.is_cpu and packed.batch_sizes.is_cpu and packed.sorted_indices.is_meta


def test_what_holds_no_tensor_is_left_alone():
    class Quantity:
        def to(self, unit):
            raise ValueError(f"{unit} is not a unit")

    values = [Quantity(), np.ones(2), "text", range(3), (1, 2), threading.Lock(), torch, Image]
    assert all(a is b for a, b in zip(Stager(META, False).move(values), values, strict=True))


def test_repeats_and_cycles_are_kept():
    node = types.SimpleNamespace(x=torch.ones(1))
    node.children = [types.SimpleNamespace(parent=node, x=node.x)]
    moved = Stager(META, False).move(node)
    assert moved.x.is_meta and moved.children[0].x is moved.x and moved.children[0].parent is moved


def test_an_attribute_that_is_never_pickled_is_kept():
    class Guarded:
        def __getstate__(self):
            return {"x": self.x}

    batch = Guarded()
    batch.x, batch.lock = torch.ones(1), threading.Lock()
    assert Stager(META, False).move(batch).lock is batch.lock


class Turnstile(Route):
    """Stages one batch for each `let_through`, and tells the test when it has begun on one."""

    def __init__(self):
        self.seen = []
        self.permits, self.entered = threading.Semaphore(0), threading.Semaphore(0)

    def stage(self, batch):
        if threading.current_thread().name == "safeloader-stager":
            self.seen.append(int(batch))
            self.entered.release()
            self.permits.acquire()
        if batch < 0:
            raise ValueError("a bad batch")
        return Staged(int(batch))

    def let_through(self, count):
        self.permits.release(count)


def queued(line, *orders):
    tickets = {order: Ticket(torch.tensor(order), order) for order in orders}
    for ticket in tickets.values():
        line.add(ticket)
    return tickets


def stager_threads():
    return [thread for thread in threading.enumerate() if thread.name == "safeloader-stager"]


def test_the_thread_takes_the_lowest_first_and_stays_a_few_ahead():
    route = Turnstile()
    line = _Line(route)
    tickets = queued(line, 9)
    route.entered.acquire()
    tickets |= queued(line, 7, 3, 5, 1, 8)
    route.let_through(99)
    for _ in range(AHEAD - 1):
        route.entered.acquire()
    assert line.take(tickets[8]).batch == 8  # by the caller, so it frees no place
    assert route.seen == [9, 1, 3]
    assert line.take(tickets[1]).batch == 1
    route.entered.acquire()
    line.close()
    assert route.seen == [9, 1, 3, 5]


def test_an_error_belongs_to_its_ticket():
    route = Turnstile()
    line = _Line(route)
    route.let_through(99)
    tickets = queued(line, -1, 2)
    route.entered.acquire()
    assert line.take(tickets[2]).batch == 2
    with pytest.raises(ValueError, match="a bad batch"):
        line.take(tickets[-1])
    line.close()


def test_the_host_batch_is_let_go_before_it_is_claimed():
    route, batch, freed = Turnstile(), torch.tensor(1), threading.Event()
    line, ticket = _Line(route), Ticket(batch, 0)
    weakref.finalize(batch, freed.set)
    del batch
    route.let_through(1)
    line.add(ticket)
    freed.wait()
    assert line.take(ticket).batch == 1
    line.close()


def test_many_batches_from_several_threads():
    stager, tickets = Stager(META, False), {}

    def submit(start):
        tickets.update({i: stager.submit(torch.empty(i), i) for i in range(start, 300, 3)})

    threads = [threading.Thread(target=submit, args=(start,)) for start in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(len(stager.claim(ticket)) == i for i, ticket in tickets.items())
    stager.close()


def test_the_thread_lives_only_while_it_is_needed():
    before = stager_threads()
    stager = Stager(META, False)
    stager.move(torch.ones(1))
    assert stager_threads() == before
    ticket = stager.submit(torch.ones(1), 0)
    stager.close()
    stager.close()
    assert stager_threads() == before
    for late in (ticket, stager.submit(torch.ones(1), 1)):
        with pytest.raises(RuntimeError, match="closed"):
            stager.claim(late)
    stager = Stager(META, False)
    stager.submit(torch.ones(1), 0)
    del stager
    gc.collect()
    assert stager_threads() == before


def test_closing_from_the_staging_thread():
    class Closing(Route):
        def stage(self, batch):
            line.close()
            closed.set()
            return Staged(batch)

    line, closed = _Line(Closing()), threading.Event()
    before = stager_threads()
    queued(line, 0)
    closed.wait()
    for thread in set(stager_threads()) - set(before):
        thread.join()
    assert stager_threads() == before


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is something to pin for")
def test_pinning_without_an_accelerator_changes_nothing():
    batch = [torch.ones(1)]
    assert Stager(None, True).move(batch) is batch
