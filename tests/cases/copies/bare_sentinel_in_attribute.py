"""An attribute that holds a bare `object()` must hold it in a worker too, and not fall back to the class's value."""

import safeloader


class Options:
    size = 224


options = Options()
options.size = object()  # stands for "keep each image's own size"


class Photos:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return options.size if isinstance(options.size, int) else 640


got = list(safeloader.DataLoader(Photos(), batch_size=None, num_workers=1))
assert got == [640], got
print("OK")
