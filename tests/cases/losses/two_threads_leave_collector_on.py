"""Two threads that each run a loader must leave Python's garbage collector switched on."""

import gc
import threading

import safeloader


def run():
    loader = safeloader.DataLoader([1, 2], batch_size=None, num_workers=1)
    for _ in range(200):
        assert list(loader) == [1, 2]


if __name__ == "__main__":
    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert gc.isenabled(), "the garbage collector is off for the rest of the run"
    print("OK")
