"""A thread that adds to a large global dict while iter() runs must not make the epoch fail. Fork takes it as it is."""

import threading
import time

import safeloader

PATHS = {}


class Photos:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return PATHS[index]


def discover(stop):
    while not stop.is_set():
        PATHS[len(PATHS)] = "new.jpg"
        time.sleep(0.001)


if __name__ == "__main__":
    PATHS.update({number: f"{number}.jpg" for number in range(100_000)})
    stop = threading.Event()
    threading.Thread(target=discover, args=(stop,), daemon=True).start()
    loader = safeloader.DataLoader(Photos(), batch_size=None, num_workers=1)
    for _ in range(10):
        assert list(loader) == ["0.jpg"]
    stop.set()
    print("OK")
