"""Must begin a new epoch, with no error: the sampler cannot repeat its order, but the saved epoch was
finished, so nothing can be lost. Passes today."""

import itertools
import random

import safeloader


class Shuffle:
    def __len__(self):
        return 40

    def __iter__(self):
        return iter(random.Random().sample(range(40), 40))


if __name__ == "__main__":
    first, second = (
        safeloader.DataLoader(range(40), 10, sampler=Shuffle(), collate_fn=list) for _ in range(2)
    )
    list(first)
    second.load_state_dict(first.state_dict())
    assert sorted([*itertools.chain(*second)]) == list(range(40))
    print("OK")
