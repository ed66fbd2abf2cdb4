"""Both ends of the transport in one process, so that tests of slots need no worker."""

from safeloader._transport.encoding import Encoder, decode
from safeloader._transport.slots import Arena, Inbox


class Loopback:
    """A worker's arena and encoder, joined directly to the trainer's inbox."""

    def __init__(self):
        self.inbox = Inbox()
        self.arena = Arena(self.inbox.add)
        self.encoder = Encoder(self.arena, lambda definition: None)

    def recall(self):
        """Give the returned slots back to the arena, as a task does, and return how many."""
        slots = self.inbox.take_returned()
        for slot in slots:
            self.arena.recall(slot)
        return len(slots)

    def send(self, batch):
        """Encode and decode a batch, and return it as the trainer would get it from a worker."""
        self.recall()
        self.encoder.begin(batch)
        del batch
        return decode(self.encoder.finish(), self.inbox)
