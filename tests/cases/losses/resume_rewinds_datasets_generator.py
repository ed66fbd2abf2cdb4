"""Must give fork's uninterrupted epoch, or raise: the dataset draws from a generator of its own, as
albumentations and MONAI do. After resuming, it must not repeat the epoch's first draws."""

import itertools

import numpy as np
import torch

import safeloader


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        return self.rng.random()


def build(loader_class, **options):
    torch.manual_seed(0)
    return loader_class(Noise(), batch_size=10, num_workers=1, collate_fn=list, **options)


if __name__ == "__main__":
    expected = [
        *itertools.chain(*build(torch.utils.data.DataLoader, multiprocessing_context="fork"))
    ]
    try:
        first = build(safeloader.DataLoader)
        got = [*itertools.chain(*itertools.islice(first, 150))]
        state = first.state_dict()
        del first
        second = build(safeloader.DataLoader)
        second.load_state_dict(state)
        got += [*itertools.chain(*second)]
    except (RuntimeError, ValueError) as error:
        assert "rng" in str(error), error
    else:
        lost, twice = len(set(expected) - set(got)), len(got) - len(set(got))
        assert got == expected, f"of {len(expected)} samples, {lost} are lost and {twice} repeated"
    print("OK")
