# expect-error: PicklabilityError | dataset.transform | cache_guard | lock
"""Must explain: no pickler can carry this lambda, because it captures a lock that is held."""

import threading

from safeloader import DataLoader


class Numbers:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return self.transform(i)


def main():
    cache_guard = threading.Lock()
    cache_guard.acquire()
    transform = lambda x: -x if cache_guard.locked() else x  # culprit
    DataLoader(Numbers(transform), num_workers=2)


if __name__ == "__main__":
    main()
