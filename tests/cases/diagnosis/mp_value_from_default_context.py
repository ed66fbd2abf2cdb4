# expect-error: shared_epoch | Synchronized
"""Must explain: the epoch is shared through a Value from the fork context, which is what a plain
multiprocessing.Value is on Linux before Python 3.14. A spawned process cannot open its lock."""

import multiprocessing

from safeloader import DataLoader


class Shards:
    def __init__(self):
        self.shared_epoch = multiprocessing.get_context("fork").Value("i", 0)  # culprit

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return (i + self.shared_epoch.value) % 4


if __name__ == "__main__":
    data = Shards()
    loader = DataLoader(data, batch_size=2, num_workers=2, persistent_workers=True)
    for epoch in range(2):
        data.shared_epoch.value = epoch
        print([batch.tolist() for batch in loader])
