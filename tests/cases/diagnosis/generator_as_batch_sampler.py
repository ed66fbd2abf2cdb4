"""Must work: the batch sampler is a one-shot generator. It cannot be pickled,
but torch never sends a sampler to a worker, and a start-up check must not use it up."""

from safeloader import DataLoader


def batches_within(budget, words):
    batch = []
    for i, word in enumerate(words):
        if batch and sum(len(words[j]) for j in batch) + len(word) > budget:
            yield batch
            batch = []
        batch.append(i)
    yield batch


if __name__ == "__main__":
    words = ["a", "bb", "ccc", "dddd", "ee", "f"]
    got = list(DataLoader(words, batch_sampler=batches_within(6, words), num_workers=2))
    assert got == [["a", "bb", "ccc"], ["dddd", "ee"], ["f"]], got
    print("OK")
