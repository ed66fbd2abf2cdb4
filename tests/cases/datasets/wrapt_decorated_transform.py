"""Must work: the transform is a module-level function under a wrapt decorator."""

import wrapt

from safeloader import DataLoader


@wrapt.decorator
def traced(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs)


@traced
def double(x):
    return 2 * x


class Numbers:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return self.transform(i)


if __name__ == "__main__":
    (batch,) = DataLoader(Numbers(double), batch_size=2, num_workers=1, pickling="quiet")
    got = batch.tolist()
    assert got == [0, 2], got
    print("OK")
