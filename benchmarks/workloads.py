"""The workloads that the speed targets refer to."""

import io
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset


class Endless(Dataset):
    """Long enough that no measurement reaches the end of an epoch."""

    def __len__(self) -> int:
        return 4_000_000


class Tabular(Endless):
    """32 floats and a label: the cost is the fixed overhead of a batch."""

    def __init__(self) -> None:
        self.features = torch.randn(4096, 32)
        self.labels = torch.arange(4096)

    def __getitem__(self, index: int) -> Any:
        return self.features[index % 4096], self.labels[index % 4096]


class Tokens(Endless):
    """Language-model windows of 512 tokens, as a dict."""

    def __init__(self) -> None:
        self.tokens = np.random.default_rng(0).integers(0, 50_000, 65_536 + 513)

    def __getitem__(self, index: int) -> Any:
        start = index % 65_536
        window = torch.from_numpy(self.tokens[start : start + 513])
        mask = torch.ones(512, dtype=torch.long)
        return {"input_ids": window[:-1], "labels": window[1:], "mask": mask, "index": index}


class Images(Endless):
    """Decoded 3x224x224 floats, 38 MB a batch: the cost is moving bytes."""

    def __init__(self) -> None:
        self.images = torch.rand(16, 3, 224, 224)

    def __getitem__(self, index: int) -> Any:
        return self.images[index % 16] * 0.5, index


class Ragged(Endless):
    """Detection samples that are never stacked: 64 tensors of mixed sizes a batch."""

    def __init__(self) -> None:
        self.image = torch.randint(0, 255, (3, 320, 320), dtype=torch.uint8)

    def __getitem__(self, index: int) -> Any:
        boxes = 1 + index % 9
        target = {
            "boxes": torch.ones(boxes, 4),
            "labels": torch.arange(boxes),
            "id": torch.tensor(index),
        }
        return self.image[:, : 200 + index % 100, : 200 + index % 77].clone(), target


def jpeg_files() -> list[bytes]:
    """Sixteen JPEGs of 500x375 pixels."""
    from PIL import Image

    rng, files = np.random.default_rng(0), []
    for _ in range(16):
        blotches = Image.fromarray(rng.integers(0, 255, (47, 62, 3), dtype=np.uint8))
        file = io.BytesIO()
        blotches.resize((500, 375), Image.BICUBIC).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files


class Jpeg(Endless):
    """Decode and resize 500x375 JPEGs: the cost is the dataset's own work."""

    def __init__(self) -> None:
        self.files = jpeg_files()

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        image = Image.open(io.BytesIO(self.files[index % 16])).resize((224, 224), Image.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255), index


class Storage(Endless):
    """Each sample waits 2 ms, as for a network store: workers beyond the cores still help."""

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.002)
        return torch.full((3, 32, 32), float(index)), index


class Arrays(Endless):
    """NumPy samples: a second of sound, and a NumPy label."""

    def __init__(self) -> None:
        self.sounds = np.random.default_rng(0).random((16, 16_000), dtype=np.float32)

    def __getitem__(self, index: int) -> Any:
        return self.sounds[index % 16] * 0.5, np.int64(index)


class Crops(Endless):
    """3x96x96 floats in a dict, for a collate function that stacks by itself."""

    def __init__(self) -> None:
        self.images = torch.rand(16, 3, 96, 96)

    def __getitem__(self, index: int) -> Any:
        return {"image": self.images[index % 16] * 0.5, "label": index}


class Sentences(Endless):
    """16 to 1,023 tokens, padded to the longest of the batch, so that batches differ in size."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.tokens = torch.from_numpy(rng.integers(0, 50_000, 1024))
        self.lengths = rng.lognormal(5, 0.7, 4099).clip(16, 1023).astype(int).tolist()

    def __getitem__(self, index: int) -> Any:
        return self.tokens[: self.lengths[index % 4099]]


def stack(samples: list[Any]) -> Any:
    images = torch.stack([sample["image"] for sample in samples])
    return {"images": images, "labels": torch.tensor([sample["label"] for sample in samples])}


def pad(samples: list[Any]) -> Any:
    tokens = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-1)
    lengths = torch.tensor([len(sample) for sample in samples])
    return {"input_ids": tokens, "mask": tokens >= 0, "lengths": lengths}


def transpose(samples: list[Any]) -> Any:
    return tuple(zip(*samples, strict=True))


class Workload(NamedTuple):
    dataset: Callable[[], Dataset]
    batch_size: int
    collate_fn: Callable[[list[Any]], Any] | None = None
    target: float | None = None  # safeloader's least rate over torch fork's, with TARGET_WORKERS
    seeding_target: float | None = None  # the most of that rate that seeding="batch" may cost
    threads: int = 1  # for each worker, in the loaders that can have them


TARGET_WORKERS = 2
WORKLOADS = {
    "tabular": Workload(Tabular, 64, target=6, seeding_target=0.25),
    "tokens": Workload(Tokens, 32, target=6),
    "images": Workload(Images, 64, target=4.5, seeding_target=0.1),
    "ragged": Workload(Ragged, 16, transpose, target=16),
    "jpeg": Workload(Jpeg, 32, target=1.15),
    "storage": Workload(Storage, 16),
    "storage-threads": Workload(Storage, 16, target=8, threads=16),
    "numpy": Workload(Arrays, 32, target=2),
    "own-collate": Workload(Crops, 32, stack, target=2),
    "padded": Workload(Sentences, 32, pad, target=2),
}
