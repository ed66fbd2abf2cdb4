"""An object that is in a long global list and in another global is one object in a worker, whatever the list's length."""

import safeloader


class Category:
    def __init__(self, name):
        self.name = name


CATEGORIES = [Category("background"), Category("cat"), Category("dog")]
LABELS = {category: number for number, category in enumerate(CATEGORIES)}
ROWS = [(f"{number}.jpg", CATEGORIES[number % 3]) for number in range(3000)]


class Photos:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return LABELS.get(ROWS[index][1], -100)


if __name__ == "__main__":
    got = list(safeloader.DataLoader(Photos(), batch_size=None, num_workers=1))
    assert got == [0, 1, 2], got
    print("OK")
