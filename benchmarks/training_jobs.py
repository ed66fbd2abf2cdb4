"""The datasets and training steps that training.py times."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks import workloads

Step = Callable[[Any], None]


class Photos(workloads.Endless):
    """The ImageNet recipe on 500x375 JPEGs."""

    def __init__(self) -> None:
        from torchvision import transforms

        self.files = workloads.jpeg_files()
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        return self.transform(Image.open(io.BytesIO(self.files[index % 16])).convert("RGB")), index


class Volumes(workloads.Endless):
    """Cached 4x128x128x128 scans, 34 MB each."""

    def __init__(self) -> None:
        self.scans = torch.rand(4, 4, 128, 128, 128)

    def __getitem__(self, index: int) -> Any:
        return self.scans[index % 4], index


def training_step(model: nn.Module, loss: Callable[[Any], torch.Tensor]) -> Step:
    """A step of AdamW in bfloat16."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(batch: Any) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(batch)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()

    return step


def classifier(*layers: nn.Module) -> Step:
    """A step that sorts the inputs into ten classes."""
    model = nn.Sequential(*layers).cuda()
    return training_step(model, lambda batch: cross_entropy(model(batch[0]), batch[1] % 10))


def mlp() -> Step:
    return classifier(
        nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def conv3d() -> Step:
    return classifier(
        nn.Conv3d(4, 32, 4, 4),
        nn.ReLU(),
        nn.Conv3d(32, 64, 3, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def resnet(name: str) -> Step:
    import torchvision

    model = torchvision.models.get_model(name).cuda().to(memory_format=torch.channels_last)

    def loss(batch: Any) -> torch.Tensor:
        return cross_entropy(model(batch[0].to(memory_format=torch.channels_last)), batch[1] % 1000)

    return training_step(model, loss)


def encoder() -> Step:
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    model = nn.Sequential(nn.Embedding(50_000, 256), layers, nn.Linear(256, 512)).cuda()

    def loss(batch: Any) -> torch.Tensor:
        scores = model(batch["input_ids"]).flatten(0, 1)
        return cross_entropy(scores, batch["labels"].flatten() % 512)

    return training_step(model, loss)


def no_step() -> Step:
    return lambda batch: None


class Job(NamedTuple):
    dataset: Callable[[], Any]
    batch_size: int
    step: Callable[[], Step]
    collate_fn: Callable[[list[Any]], Any] | None = None
    over_floor: float | None = None  # the most that device= may take, over the floor's time
    or_bus: bool = False  # whether the bus's time counts as the floor when it is longer
    under_torch: float | None = None  # the least that torch may take, over the time with device=


JOBS = {
    "copy": Job(workloads.Images, 128, no_step, under_torch=5),
    "copy-ragged": Job(workloads.Ragged, 16, no_step, workloads.transpose),
    "mlp": Job(workloads.Tabular, 256, mlp, over_floor=1.3),
    "encoder": Job(workloads.Tokens, 32, encoder, over_floor=1.05),
    "resnet18": Job(workloads.Images, 256, lambda: resnet("resnet18"), over_floor=1.05),
    "resnet50-jpeg": Job(Photos, 128, lambda: resnet("resnet50")),
    "conv3d": Job(Volumes, 4, conv3d, over_floor=1.2, or_bus=True),
}
