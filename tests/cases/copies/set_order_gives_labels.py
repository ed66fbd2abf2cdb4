"""Must equal fork, or raise: a label is a name's place in a set. The main process decodes predictions
by the same set, so workers must see its order."""

import functools

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Animals:
    def __init__(self, names):
        self.names = names
        self.classes = set(names)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return list(self.classes).index(self.names[index])


def epoch(loader_class):
    dataset = Animals(["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay"])
    labels = loader_class(dataset, batch_size=None, num_workers=1)
    return [list(dataset.classes)[label] for label in labels]


if __name__ == "__main__":
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "classes" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
