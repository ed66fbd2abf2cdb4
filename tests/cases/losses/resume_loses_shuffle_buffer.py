"""Must give every sample once, or raise: a shuffled Hugging Face stream is resumed in mid-epoch."""

import itertools

import datasets
import torch

import safeloader


def rows():
    for n in range(3000):
        yield {"n": n}


def numbers(batch):
    return [row["n"] for row in batch]


def build(loader_class, **options):
    stream = datasets.IterableDataset.from_generator(rows).shuffle(seed=0)
    return loader_class(stream, batch_size=10, num_workers=1, collate_fn=numbers, **options)


if __name__ == "__main__":
    expected = [
        *itertools.chain(*build(torch.utils.data.DataLoader, multiprocessing_context="fork"))
    ]
    try:
        first = build(safeloader.DataLoader)
        got = [*itertools.chain(*itertools.islice(first, 20))]
        state = first.state_dict()
        del first
        second = build(safeloader.DataLoader)
        second.load_state_dict(state)
        got += [*itertools.chain(*second)]
    except (RuntimeError, ValueError) as error:
        assert "buffer" in str(error), error
    else:
        lost, twice = len(set(expected) - set(got)), len(got) - len(set(got))
        assert sorted(got) == sorted(expected), (
            f"of {len(expected)} samples, {lost} are lost and {twice} repeated"
        )
    print("OK")
