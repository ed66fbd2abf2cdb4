"""Must give every sample once, with no error: a stream shuffles by a new seed in each epoch, and its state
holds that seed. Reading it again from the start would give another order. Passes today."""

import itertools
import random

import torch

import safeloader


class Shuffled(torch.utils.data.IterableDataset):
    seed, at = None, 0

    def state_dict(self):
        return {"seed": self.seed, "at": self.at}

    def load_state_dict(self, state):
        self.seed, self.at = state["seed"], state["at"]

    def __iter__(self):
        self.seed = self.seed or random.SystemRandom().getrandbits(60)
        for n in random.Random(self.seed).sample(range(200), 200)[self.at :]:
            self.at += 1
            yield n
        self.seed, self.at = None, 0


if __name__ == "__main__":
    for workers in (1, 0):
        first, second = (
            safeloader.DataLoader(Shuffled(), 10, num_workers=workers, collate_fn=list)
            for _ in range(2)
        )
        got = [*itertools.chain(*itertools.islice(first, 12))]
        second.load_state_dict(first.state_dict())
        del first
        got += [*itertools.chain(*second)]
        assert sorted(got) == list(range(200)), f"{200 - len(set(got))} of 200 samples are lost"
    print("OK")
