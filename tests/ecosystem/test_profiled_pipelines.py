"""The benchmark's profile names the transforms of other libraries' pipelines."""

import numpy as np
import pytest

import safeloader


class Transformed:
    def __init__(self, pipeline):
        self.pipeline = pipeline

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.pipeline(np.ones((8, 8, 3), np.float32))


def transforms_of(pipeline):
    result = safeloader.benchmark(Transformed(pipeline), workers=0, seconds=0.02, profile=True)
    return [(each.depth, each.position, each.name) for each in result.profile.transforms]


def test_albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")
    flip = library.OneOf([library.HorizontalFlip()], p=1)
    pipeline = library.Compose([library.CenterCrop(4, 4), flip])
    assert transforms_of(lambda image: pipeline(image=image)) == [
        (0, None, "Compose"),
        (1, 0, "CenterCrop"),
        (1, 1, "OneOf"),
        (2, 0, "HorizontalFlip"),
    ]


def test_monai():
    library = pytest.importorskip("monai.transforms")
    pipeline = library.Compose([library.ScaleIntensity(), library.RandFlip(1.0)])
    assert transforms_of(pipeline) == [
        (0, None, "Compose"),
        (1, 0, "ScaleIntensity"),
        (1, 1, "RandFlip"),
    ]
