"""Samplers in the styles that people write, with and without a state of their own."""

import random

import numpy as np
import torch
from torch.utils import data


class Eager:
    def __iter__(self):
        return iter(np.random.permutation(9).tolist())


class Lazy:
    def __iter__(self):
        return (random.randrange(99) for _ in range(13))


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        yield from self.rng.permutation(9).tolist()


class Counting:
    """Holds its position, and an order that no seed gives."""

    def __init__(self):
        self.order, self.at, self.yielded = [], 0, 0

    def __len__(self):
        return 9

    def __iter__(self):
        while self.at < 9:
            self.order = self.order or random.SystemRandom().sample(range(9), 9)
            self.at, self.yielded = self.at + 1, self.yielded + 1
            yield self.order[self.at - 1]
        self.order, self.at = [], 0

    def state_dict(self):
        return {"order": self.order, "at": self.at}

    def load_state_dict(self, state):
        self.order, self.at = state["order"], state["at"]


class Epochs:
    """Its state holds no position."""

    epoch = 0

    def __len__(self):
        return 7

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(7), 7)
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class Cursor:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at > 8:
            raise StopIteration
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Cursors(data.IterableDataset):
    """Only its iterator has a state. It serves as a sampler too."""

    def __len__(self):
        return 8

    def __iter__(self):
        return Cursor()


class EpochsCountedFirst(Epochs):
    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(7), 7))


class Place:
    """Like torchdata's distributed sampler, it starts over unless it was just given a state."""

    at = start = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 8:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class CountsAfterYielding(Place):
    def __iter__(self):
        while self.at < 8:
            yield self.at
            self.at += 1
        self.at = 0


class StartsOverEarly(Place):
    def __iter__(self):
        for index in range(self.at, 8):
            self.at = (index + 1) % 8
            yield index


class SavesItsGenerator(Place):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __iter__(self):
        return (int(torch.randint(99, (), generator=self.generator)) for _ in super().__iter__())

    def state_dict(self):
        return {"at": self.at, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.generator.set_state(state["generator"])
