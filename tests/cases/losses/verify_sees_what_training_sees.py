"""Linux: verify= reads the sampler's keys, and raises for a difference from fork in a sample or in collate_fn, with a worker_init_fn too."""

from pathlib import Path

import safeloader


def origin():
    """The same in the main process and in its forks, and another in any spawned process."""
    return Path("/proc/self/cmdline").read_text()


class ByName:
    def __init__(self, differs):
        self.differs = differs

    def __getitem__(self, name):
        return {"name": name.upper(), "origin": origin() if self.differs else ""}


def complaint(dataset, **options):
    try:
        list(
            safeloader.DataLoader(
                dataset, sampler=["a", "b"], num_workers=1, verify=2, pickling="quiet", **options
            )
        )
    except safeloader.PicklabilityError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    assert not complaint(ByName(False))
    assert "origin" in complaint(ByName(True)), "a sample with a key of the sampler's"
    assert "origin" in complaint(ByName(True), worker_init_fn=abs), "with a worker_init_fn"
    assert "stamp" in complaint(ByName(False), collate_fn=lambda rows: {"stamp": origin()}), (
        "in collate_fn"
    )
    print("OK")
