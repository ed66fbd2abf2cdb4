"""Trains a small CNN on handwritten digits, read from PNG files by two spawned workers.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

from safeloader import DataLoader


def write_images(folder):
    """One folder for each digit, with every fifth image held out."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if number % 5 else "test") / str(digit) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype("uint8")).save(path)


def make_loader(folder, training):
    jitter = [transforms.RandomAffine(8, translate=(0.05, 0.05))] if training else []
    transform = transforms.Compose(
        [
            transforms.Grayscale(),
            transforms.Resize(16),
            *jitter,
            transforms.ToTensor(),
            transforms.Lambda(lambda x: 2 * x - 1),  # torch's spawn loader would fail here
        ]
    )
    return DataLoader(
        datasets.ImageFolder(folder, transform),
        batch_size=32,
        shuffle=training,
        num_workers=2,
        device="auto",
        pickling="warn" if training else "quiet",
    )


def make_model():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


def train(model, loader, epochs):
    from tqdm import tqdm

    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    with tqdm(total=epochs * len(loader), desc="Training", unit="batch") as bar:
        for epoch in range(1, epochs + 1):
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                bar.set_postfix(epoch=epoch, loss=f"{loss.item():.3f}", refresh=False)
                bar.update()


@torch.no_grad()
def accuracy(model, loader):
    right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in loader)
    return right / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is tiny: leave the other cores to the workers
    available = torch.accelerator.is_available()
    model = make_model().to(torch.accelerator.current_accelerator() if available else "cpu")
    with tempfile.TemporaryDirectory() as name:
        write_images(Path(name))
        loader = make_loader(Path(name, "train"), training=True)
        train(model, loader, epochs)
        print(loader.stats())
        held_out = make_loader(Path(name, "test"), training=False)  # it finds the workers warm
        print(f"Held-out accuracy: {accuracy(model, held_out):.1%}")


if __name__ == "__main__":
    main()
