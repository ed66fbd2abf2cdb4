"""A slot waits for Apple's GPU. `torch.mps` is a substitute here, whose queue the tests run."""

import ctypes

import pytest
import torch
from loopback import Loopback

WIDTH = 20_000


class Metal:
    """Reads the host's memory only when its queue is run, and keeps no tensor alive."""

    def __init__(self):
        self.queue, self.seen, self.allocated = [], [], 1

    def is_available(self):
        return True

    def current_allocated_memory(self):
        return self.allocated

    def Event(self):
        return Event(self.queue)

    def copy(self, tensor):
        address = tensor.data_ptr()
        self.queue.append(lambda: self.seen.append(ctypes.c_int32.from_address(address).value))

    def run(self, leave=0):
        while len(self.queue) > leave:
            self.queue.pop(0)()


class Event:
    def __init__(self, queue):
        self.queue, self.is_done = queue, False

    def record(self):
        self.queue.append(lambda: setattr(self, "is_done", True))

    def query(self):
        return self.is_done


@pytest.fixture
def metal(monkeypatch):
    monkeypatch.setattr(torch, "mps", metal := Metal())
    return metal


def row(number, width=WIDTH):
    return torch.full((width,), number, dtype=torch.int32)


@pytest.mark.parametrize("lag", [0, 3, 10])
def test_a_late_copy_reads_its_own_batch_and_slots_still_go_back(metal, lag):
    link, addresses = Loopback(), set()
    for number in range(40):
        batch = link.send(row(number))
        addresses.add(batch.data_ptr())
        metal.copy(batch)
        del batch
        metal.run(leave=lag)
    metal.run()
    assert metal.seen == list(range(40)) and len(addresses) <= lag + 2


def test_a_late_copy_of_a_small_tensor_reads_its_own_bytes(metal):
    link = Loopback()
    for number in range(40):
        metal.copy(link.send(row(number, width=50)))
        metal.run(leave=10)
    metal.run()
    assert metal.seen == list(range(40))


def test_no_event_is_queued_while_mps_is_unused(metal):
    metal.allocated, link = 0, Loopback()
    link.send(row(0))
    assert link.recall() == 1 and not metal.queue
