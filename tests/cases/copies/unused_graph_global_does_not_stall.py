"""A global that holds 200 objects which link to each other must not stall iter(). Fork starts at once."""

import random
import signal

import safeloader


class Town:
    def __init__(self):
        self.roads = []


def too_slow(*_):
    raise SystemExit("iter() has used 20 s of CPU time on 200 objects that the dataset never reads")


if __name__ == "__main__":
    draw = random.Random(0)
    towns = [Town() for _ in range(200)]
    for town in towns:
        town.roads += draw.sample(towns, 4)

    loader = safeloader.DataLoader([1, 2], batch_size=None, num_workers=1)
    signal.signal(signal.SIGVTALRM, too_slow)
    signal.setitimer(signal.ITIMER_VIRTUAL, 20)
    assert list(loader) == [1, 2]
    print("OK")
