# expect-error: collate_fn | metrics_writer | Thread
"""Must explain, when strict: collate_fn is a method of the trainer, which takes the whole trainer,
including a TensorBoard-style writer and its background thread."""

import threading
import time

import torch

from safeloader import DataLoader


class MetricsWriter:
    def __init__(self):
        self.flusher = threading.Thread(target=time.sleep, args=(600,), daemon=True)  # culprit
        self.flusher.start()


class Trainer:
    def __init__(self):
        self.pad_value = -1
        self.metrics_writer = MetricsWriter()

    def pad(self, rows):
        width = max(map(len, rows))
        return torch.tensor([row + [self.pad_value] * (width - len(row)) for row in rows])

    def fit(self, rows):
        for batch in DataLoader(
            rows, batch_size=2, num_workers=2, collate_fn=self.pad, pickling="strict"
        ):
            print(batch.tolist())


if __name__ == "__main__":
    Trainer().fit([[1], [2, 3], [4, 5, 6], [7]])
