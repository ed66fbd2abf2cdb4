"""Runs scenarios with torch's forked worker and with one warm safeloader worker.

A scenario is a generator. For each function that it yields, both loaders run an epoch whose
samples are that function's results, and the two must be equal.
"""

import traceback

import pytest
import torch

import safeloader

SCENARIOS = []


class Holder:
    read = None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.read()


def scenario(function):
    SCENARIOS.append(function)
    return function


def shown(sample):
    return repr(sample)


HOLDER = Holder()


def loader(**options):
    options = {"batch_size": None, "collate_fn": shown, "pickling": "quiet", **options}
    return safeloader.DataLoader(HOLDER, num_workers=1, **options)


def ours(read, **options):
    HOLDER.read = read
    return list(loader(**options))


def forks(read):
    HOLDER.read = read
    options = {"batch_size": None, "collate_fn": shown, "multiprocessing_context": "fork"}
    return list(torch.utils.data.DataLoader(HOLDER, num_workers=1, **options))


def run_scenarios():
    failed = []
    for each in SCENARIOS:
        try:
            for read in each() or ():
                torch.manual_seed(0)
                expected = forks(read)
                torch.manual_seed(0)
                got = ours(read)
                assert got == expected, f"\n ours {got}\n fork {expected}"
        except (Exception, pytest.fail.Exception):
            failed.append(each.__name__)
            print(f"== {each.__name__}", traceback.format_exc(limit=-1))
    assert SCENARIOS and not failed, failed
    print("OK")
