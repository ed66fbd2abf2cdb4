"""An error that a signal handler raises reaches the training loop, wherever the signal lands.

Here it lands while the loader reads the sampler's state, as it does after each batch. The loop
must see the error, and a state must still be there to save.
"""

import signal

import safeloader


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


class Counting:
    def __init__(self):
        self.position, self.signals = 0, [signal.SIGTERM]

    def __iter__(self):
        while self.position < 20:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        if self.position == 10 and self.signals:
            signal.raise_signal(self.signals.pop())  # in place of one from outside, just now
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


signal.signal(signal.SIGTERM, preempt)
sampler = Counting()
loader = safeloader.DataLoader(range(20), batch_size=2, sampler=sampler)
was_told = False
try:
    for _ in loader:
        pass
except Preempted:
    was_told = True
try:
    outcome = loader.state_dict()["batches"]
except RuntimeError as error:
    outcome = repr(error)
assert sampler.signals or was_told, f"the handler's error was lost; state_dict gave {outcome}"
assert isinstance(outcome, int), outcome
print("OK")
