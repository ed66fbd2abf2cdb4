"""Sends values to a warm worker, for the tests of the payload."""

import warnings

import toys

from safeloader import SafeLoaderWarning
from safeloader._check.startup import Inspector


def in_worker(box, use, value):
    """What `use(value)` gives in a real worker."""
    box.fill(read=lambda _: [use(value)], length=1)
    try:
        ((result,),) = toys.loader(box, num_workers=1, batch_size=None, collate_fn=toys.same)
    finally:
        box.fill()
    return result


def check(dataset, collate_fn=None, pickling="warn", inspector=None, **options):
    """The payload of one send, and the text of each warning."""
    sent = {"dataset": dataset, "collate_fn": collate_fn, "worker_init_fn": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        payload = (inspector or Inspector()).pack(
            sent, {}, pickling=pickling, import_script=None, **options
        )
    return payload, [str(each.message) for each in caught if each.category is SafeLoaderWarning]


class Holder:
    """A dataset that reads its one attribute."""

    def __init__(self, part):
        self.part = part

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.part
