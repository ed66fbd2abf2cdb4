"""Must give whole epochs, as fork does: a Hugging Face stream's loader is saved between two epochs and
loaded. Nothing calls set_epoch, since it is not shuffled. The epochs that follow must not be empty."""

import itertools

import datasets

import safeloader


def rows():
    for n in range(60):
        yield {"n": n}


def numbers(batch):
    return [row["n"] for row in batch]


def build(**options):
    stream = datasets.IterableDataset.from_generator(rows)
    return safeloader.DataLoader(stream, batch_size=10, collate_fn=numbers, **options)


if __name__ == "__main__":
    for options in ({"num_workers": 1, "persistent_workers": True}, {"num_workers": 0}):
        first = build(**options)
        assert [*itertools.chain(*first)] == list(range(60))
        state = first.state_dict()
        del first
        second = build(**options)
        second.load_state_dict(state)
        lengths = [len([*itertools.chain(*second)]) for _ in range(2)]
        assert lengths == [60, 60], f"with {options}, the next epochs have {lengths} of 60 samples"
    print("OK")
