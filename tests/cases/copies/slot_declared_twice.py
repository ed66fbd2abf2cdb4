"""Must work, as under fork: a class repeats a name from its base's __slots__, as xarray's do. Python uses the subclass's slot."""

from safeloader import DataLoader


class Base:
    __slots__ = ("scale",)


class Settings(Base):
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


SETTINGS = Settings(1)


class Numbers:
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return i * SETTINGS.scale


if __name__ == "__main__":
    SETTINGS.scale = 10
    got = list(DataLoader(Numbers(), batch_size=None, num_workers=1))
    assert got == [0, 10, 20], f"got {got}; fork gives [0, 10, 20]"
    print("OK")
