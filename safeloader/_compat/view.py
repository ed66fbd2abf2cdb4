"""Shows torch's iterators a loader with some attributes changed. It imports nothing of torch."""

from typing import Any


class LoaderView:
    """Has the `changed` attributes, and reads all others from the loader that is `viewed`."""

    def __init__(self, viewed: Any, **changed: Any) -> None:
        self.viewed = viewed
        vars(self).update(changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.viewed, name)
