"""Must work as under fork, or name the attribute in a warning or an error.

The dataset's __getstate__ leaves its trainer out, so that checkpoints stay small. __getitem__ reads the
trainer's epoch if there is a trainer. Fork never calls __getstate__, so its workers see the epoch.
"""

import types
import warnings

from safeloader import DataLoader


class Curriculum:
    def __init__(self):
        self.trainer = None

    def __getstate__(self):
        return {**self.__dict__, "trainer": None}

    def __len__(self):
        return 3

    def __getitem__(self, i):
        epoch = 0 if self.trainer is None else self.trainer.current_epoch
        return i + 100 * epoch


if __name__ == "__main__":
    dataset = Curriculum()
    dataset.trainer = types.SimpleNamespace(current_epoch=3)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            got = list(DataLoader(dataset, batch_size=None, num_workers=1))
        except Exception as error:
            got, seen = None, [types.SimpleNamespace(message=error)]
    told = any("trainer" in str(w.message) and "__getstate__" in str(w.message) for w in seen)
    assert got == [300, 301, 302] or told, (
        f"nothing was said, and got {got}; fork gives [300, 301, 302]"
    )
    print("OK")
