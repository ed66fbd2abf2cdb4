# expect-error: PicklabilityError | dataset.steps['train'][1] | sampler.weight | collate_fn
"""Must explain: strict mode refuses, in one error, all that standard pickle cannot carry."""

from safeloader import DataLoader


class Numbers:
    def __init__(self, steps):
        self.steps = steps

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return i


class Weighted:
    def __init__(self, weight):
        self.weight = weight

    def __iter__(self):
        return iter(sorted(range(4), key=self.weight))


if __name__ == "__main__":
    DataLoader(
        Numbers({"train": [abs, lambda x: x + 1]}),  # culprit
        sampler=Weighted(lambda i: -i),  # culprit
        collate_fn=lambda rows: rows,  # culprit
        num_workers=2,
        pickling="strict",
    )
