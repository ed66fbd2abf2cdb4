"""Must give every sample once, or raise: the sampler shuffles with a new NumPy generator, and yields
NumPy's integers."""

import itertools

import numpy as np
import torch

import safeloader


class Shuffle:
    def __len__(self):
        return 400

    def __iter__(self):
        return iter(np.random.default_rng().permutation(400))


def build(loader_class, **options):
    return loader_class(
        range(400), 10, sampler=Shuffle(), num_workers=1, collate_fn=list, **options
    )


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
        assert "sampler" in str(error), error
    else:
        lost, twice = len(set(expected) - set(got)), len(got) - len(set(got))
        assert sorted(got) == sorted(expected), (
            f"of {len(expected)} samples, {lost} are lost and {twice} repeated"
        )
    print("OK")
