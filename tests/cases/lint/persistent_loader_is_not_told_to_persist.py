"""A loader with persistent workers sends its dataset once, so nothing tells it that it pays in each epoch."""

import warnings

from safeloader import DataLoader


class Vocabulary:
    def __init__(self):
        self.ranks = {f"token{number}": number for number in range(1_000_000)}


class Captions:
    def __init__(self):
        self.vocabulary = Vocabulary()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index if self.vocabulary else -1


if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = DataLoader(Captions(), num_workers=1, persistent_workers=True)
        for _ in range(2):
            assert len(list(loader)) == 4
    wrong = [
        str(each.message) for each in caught if "set persistent_workers=True" in str(each.message)
    ]
    assert not wrong, wrong
    print("OK")
