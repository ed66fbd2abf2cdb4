"""Must work: a lambda in a transform list is named once at start-up and then carried.
The custom sampler, which its author would suspect, is not blamed."""

import pickle
import warnings

from safeloader import DataLoader, check_picklable


class Chain:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        for step in self.steps:
            value = step(value)
        return value


class Glyphs:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 60

    def __getitem__(self, i):
        return self.transform(i)


class OnePerClass:
    def __iter__(self):
        return iter([3, 27, 41, 59])


if __name__ == "__main__":
    invert = lambda value: 255 - value
    place = f"lambda_named_and_carried.py:{invert.__code__.co_firstlineno}"
    glyphs = Glyphs(Chain(abs, invert))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = DataLoader(glyphs, batch_size=2, sampler=OnePerClass(), num_workers=2)
        for _ in range(2):
            assert [batch.tolist() for batch in loader] == [[252, 228], [214, 196]]
    (message,) = [str(warning.message) for warning in caught if place in str(warning.message)]
    assert "dataset.transform.steps[1]" in message and "255 - value" in message, message

    try:
        check_picklable(glyphs)
    except pickle.PicklingError as error:
        assert place in str(error) and "transform.steps[1]" in str(error), error
    else:
        raise AssertionError("the lint call let a lambda through")
    assert [f.path for f in check_picklable(loader, raise_exception=False).findings] == [
        "dataset.transform.steps[1]"
    ]
    assert check_picklable(glyphs, pickler="safeloader").ok
    print("OK")
