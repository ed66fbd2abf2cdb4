"""Must equal fork, as it does today: since the import, compiled code holds a global that the main process changes later."""

import codecs

import torch

import safeloader

OPTIONS = {"gain": 1}
codecs.register_error("gain", lambda error, options=OPTIONS: (str(options["gain"]), error.end))


class Gains:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return int(b"\xff".decode("ascii", "gain"))


if __name__ == "__main__":
    for OPTIONS["gain"] in (5, 7):
        expected = list(
            torch.utils.data.DataLoader(
                Gains(), None, num_workers=1, multiprocessing_context="fork"
            )
        )
        assert (
            list(safeloader.DataLoader(Gains(), None, num_workers=1))
            == expected
            == [OPTIONS["gain"]]
        )
    print("OK")
