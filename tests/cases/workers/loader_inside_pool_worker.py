"""Must work: a loader with workers is used inside a multiprocessing.Pool job."""

import multiprocessing

from safeloader import DataLoader


def job(_):
    try:
        return next(iter(DataLoader([0, 1], batch_size=2, num_workers=1))).tolist()
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (got,) = pool.map(job, [0])
    assert got == [0, 1], got
    print("OK")
