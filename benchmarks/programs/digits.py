"""Three whole jobs on the demo's images and model: `python digits.py JOB LOADER`.

JOB is demo, folds or sweep, and LOADER is safeloader or a start method. Without LOADER it uses
torch's default, as a script for `safeloader run` would. It prints the held-out loss last.
It does not import the demo, which would make torch's loaders pay for importing safeloader, and it
lacks the demo's lambda, which torch's spawn loader cannot run.
"""

import functools
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils import data
from torchvision import datasets, transforms

FOLDS, RATES = 5, (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)


def write_images(folder):
    from PIL import Image
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    for digit in range(10):
        (folder / str(digit)).mkdir()
    for number, image in enumerate((pixels * 255 / 16).astype("uint8").reshape(-1, 8, 8)):
        Image.fromarray(image).save(folder / str(digits[number]) / f"{number}.png")


def images(folder, fold, training):
    """Every fifth image, starting at `fold`, or for training all the others."""
    jitter = [transforms.RandomAffine(8, translate=(0.05, 0.05))] if training else []
    steps = [transforms.Grayscale(), transforms.Resize(16), *jitter, transforms.ToTensor()]
    every = datasets.ImageFolder(
        folder, transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)])
    )
    return data.Subset(every, [n for n in range(len(every)) if (n % FOLDS != fold) == training])


def trial(make_loader, folder, fold=0, rate=3e-3, epochs=1):
    """Train a new model from new datasets and loaders, and return its held-out loss."""
    training = make_loader(images(folder, fold, True), batch_size=32, shuffle=True)
    held_out = make_loader(images(folder, fold, False), batch_size=32)
    model = nn.Sequential()
    for inputs, outputs in ((1, 16), (16, 32)):
        model.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)])
    model.extend([nn.Flatten(), nn.Linear(32 * 4 * 4, 10)])
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    criterion = nn.CrossEntropyLoss()
    for _ in range(epochs):
        for pixels, labels in training:
            optimizer.zero_grad()
            criterion(model(pixels), labels).backward()
            optimizer.step()
    with torch.no_grad():
        return statistics.fmean(criterion(model(x), y).item() for x, y in held_out)


JOBS = {
    "demo": lambda run: run(epochs=5),
    "folds": lambda run: statistics.fmean(run(fold=fold) for fold in range(FOLDS)),
    "sweep": lambda run: min(run(rate=rate) for rate in RATES),
}


def main(job, loader=None):
    if loader == "safeloader":
        import safeloader

        kind = safeloader.DataLoader
    else:
        kind = functools.partial(data.DataLoader, multiprocessing_context=loader)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder))
        print(JOBS[job](functools.partial(trial, functools.partial(kind, num_workers=2), folder)))


if __name__ == "__main__":
    main(*sys.argv[1:])
