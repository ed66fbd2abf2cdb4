"""Both ends of the transport in one process, so that tests of slots need no worker."""

from safeloader._transport.arena import Arena
from safeloader._transport.encoding import Encoder
from safeloader._transport.inbox import Inbox
from safeloader._transport.layouts import decode


class Loopback:
    def __init__(self):
        self.inbox = Inbox()
        self.arena = Arena(self.inbox.add)
        self.encoder = Encoder(self.arena, lambda definition: None)

    def recall(self):
        """Gives the returned slots back to the arena, as a task does, and counts them."""
        slots = self.inbox.take_returned()
        for slot in slots:
            self.arena.recall(slot)
        return len(slots)

    def send(self, batch):
        """The batch as the trainer would get it from a worker."""
        self.recall()
        self.encoder.begin(batch)
        del batch
        return decode(self.encoder.finish(), self.inbox)
