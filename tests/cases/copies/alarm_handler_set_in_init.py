"""Must equal fork, or raise: __init__ installs a SIGALRM handler, and __getitem__ uses an alarm to give
up on a download that stalls. The alarm must not be swallowed."""

import functools
import signal
import time

import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


def give_up(number, frame):
    raise TimeoutError


class Downloads:
    def __init__(self):
        signal.signal(signal.SIGALRM, give_up)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        signal.alarm(1)
        try:
            time.sleep(8)  # a server that never answers would block for ever
            return "waited it out"
        except TimeoutError:
            return "gave up"


def epoch(loader_class):
    return list(loader_class(Downloads(), batch_size=None, num_workers=1))


if __name__ == "__main__":
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "SIGALRM" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
