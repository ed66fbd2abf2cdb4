"""Must work, as under torch's spawn loader: a class says how it crosses processes with
multiprocessing.reduction.register."""

from multiprocessing import reduction

from safeloader import DataLoader


class Reader:
    def __init__(self, offset):
        self.offset, self.rows = offset, (n for n in range(offset))


def reopen(reader):
    return Reader, (reader.offset,)


reduction.register(Reader, reopen)


class Records:
    def __init__(self):
        self.reader = Reader(10)

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return self.reader.offset + next(self.reader.rows)


if __name__ == "__main__":
    got = next(iter(DataLoader(Records(), batch_size=2, num_workers=1))).tolist()
    assert got == [10, 11], got
    print("OK")
