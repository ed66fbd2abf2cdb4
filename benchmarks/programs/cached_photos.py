"""Ten epochs of a small model over JPEGs: `python cached_photos.py LOADER`.

LOADER is safeloader, a start method, or "persistent" for fork with persistent workers. The dataset
keeps each image once it is decoded and resized: under safeloader in a SharedCache, and under
torch's loaders in a dict, which is lost when a worker ends. The last line that it prints is the
last epoch's loss.

Making a JPEG takes longer than decoding one, so the samples share 64 files. Each sample is decoded
and cached by itself all the same.
"""

import functools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils import data

SAMPLES, FILES, CLASSES, SIDE, CROP, EPOCHS = 2048, 64, 8, 72, 64, 10


def write_photos(folder):
    rng = np.random.default_rng(0)
    for number in range(FILES):
        blotches = Image.fromarray(rng.integers(0, 255, (60, 80, 3), dtype=np.uint8))
        blotches.resize((640, 480), Image.BICUBIC).save(folder / f"{number}.jpg", quality=90)


class Photos:
    def __init__(self, folder, cache):
        self.folder, self.cache = folder, cache

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if index not in self.cache:
            with Image.open(self.folder / f"{index % FILES}.jpg") as image:
                self.cache[index] = np.array(image.resize((SIDE, SIDE), Image.BILINEAR))
        top, left = torch.randint(SIDE - CROP, (2,)).tolist()
        pixels = self.cache[index][top : top + CROP, left : left + CROP]
        return torch.from_numpy(pixels), index % CLASSES


def train(loader):
    model = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2))
    model.extend([nn.ReLU(), nn.Flatten(), nn.Linear(32 * 7 * 7, CLASSES)])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(EPOCHS):
        losses = []
        for pixels, labels in loader:
            optimizer.zero_grad()
            scores = model(pixels.permute(0, 3, 1, 2) / 128 - 1)
            loss = nn.functional.cross_entropy(scores, labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return statistics.fmean(losses)


def main(loader):
    if loader == "safeloader":
        import safeloader

        kind, cache = safeloader.DataLoader, safeloader.SharedCache()
    else:
        options = {"multiprocessing_context": loader}
        if loader == "persistent":
            options = {"multiprocessing_context": "fork", "persistent_workers": True}
        kind, cache = functools.partial(data.DataLoader, **options), {}
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder))
        print(train(kind(Photos(Path(folder), cache), 32, shuffle=True, num_workers=2)))


if __name__ == "__main__":
    main(*sys.argv[1:])
