"""`safeloader check data:Rows` builds the dataset. Given the same class, check_picklable must not pass in silence."""

import torch

from safeloader import check_picklable


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = lambda value: -value

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(index)


if __name__ == "__main__":
    assert not check_picklable(Rows(), raise_exception=False)
    try:
        report = check_picklable(Rows, raise_exception=False)
    except TypeError as error:
        assert "instance" in str(error), error
    else:
        assert not report.ok or "instance" in str(report), (
            f"a class was checked in place of its instance: {report}"
        )
    print("OK")
