"""Real datasets give the batches that torch's loader gives with forked workers."""

import multiprocessing

import pytest
from launching import launch
from programs import write

pytestmark = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="the reference is fork"
)

COMPARING = """
    from collections.abc import Mapping
    import numpy as np, torch, safeloader

    def plain(value):
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return type(value), value.dtype, value.tolist(), getattr(value, "__dict__", None)
        if isinstance(value, Mapping):
            return type(value), {key: plain(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return type(value), [plain(item) for item in value]
        return value

    def two_epochs(loader, before_epoch):
        torch.manual_seed(0)
        epochs = []
        for epoch in range(2):
            before_epoch(epoch)
            epochs.append([plain(batch) for batch in loader])
        return epochs

    def assert_same(dataset, before_epoch=lambda epoch: None, workers=2, **options):
        forked = torch.utils.data.DataLoader(
            dataset, num_workers=workers, multiprocessing_context="fork", **options
        )
        expected = two_epochs(forked, before_epoch)
        loader = safeloader.DataLoader(dataset, num_workers=workers, pickling="quiet", **options)
        assert two_epochs(loader, before_epoch) == expected
        assert len(expected[0]) > 2 and expected[0] != expected[1]
        return loader
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "comparing.py", COMPARING)
    return tmp_path


def test_torchvision(folder):
    source = """
        import os
        import numpy as np, torch
        from PIL import Image
        from torchvision import datasets, tv_tensors
        from torchvision.transforms import v2
        from comparing import assert_same

        def annotate(image):
            boxes = tv_tensors.BoundingBoxes([[2, 3, 20, 25]], format="XYXY", canvas_size=(32, 32))
            image = v2.functional.to_image(image)
            return {"image": image, "boxes": boxes, "mask": tv_tensors.Mask(image[0] > 128)}

        def collate(samples):  # default_collate would drop the subclasses
            images = [(sample["image"], label) for sample, label in samples]
            return v2.MixUp(num_classes=2)(*torch.utils.data.default_collate(images)), samples

        for n in range(10):
            os.makedirs(f"photos/{n % 2}", exist_ok=True)
            pixels = np.random.default_rng(n).integers(0, 256, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(f"photos/{n % 2}/{n}.{'jpg' if n % 3 else 'png'}")
        transform = v2.Compose([
            annotate,
            v2.RandomResizedCrop(24),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, 0.4),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
            v2.Lambda(lambda image: tv_tensors.wrap(1 - image, like=image), tv_tensors.Image),
        ])
        photos = datasets.ImageFolder("photos", transform)
        assert_same(photos, batch_size=3, shuffle=True)
        loader = assert_same(photos, batch_size=3, shuffle=True, collate_fn=collate)
        boxes = next(iter(loader))[1][0][0]["boxes"]
        assert type(boxes) is tv_tensors.BoundingBoxes and boxes.canvas_size == (24, 24)
        print("OK")
    """
    assert "SafeLoaderWarning" not in launch(folder, source).stderr


def test_hugging_face_datasets(folder):
    source = """
        import itertools, json
        import datasets, tokenizers, transformers, safeloader
        from comparing import assert_same, plain

        words = ["[PAD]", "[UNK]", *"a quick loader never forks its workers".split()]
        core = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
        )
        core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")

        def collate(rows):
            batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
            return batch, [row["number"] for row in rows]

        files = [f"part{part}.jsonl" for part in range(4)]
        for part, name in enumerate(files):
            with open(name, "w") as file:
                for n in range(6 * part, 6 * part + 6):
                    row = {"text": " ".join(words[2 : 3 + n % 7]), "number": n}
                    print(json.dumps(row), file=file)

        table = datasets.Dataset.from_json(files, cache_dir="cache").select(range(1, 23))
        table = table.with_transform(lambda rows: {**rows, "number": [-n for n in rows["number"]]})
        loader = assert_same(table, workers=1, batch_size=4, shuffle=True, collate_fn=collate)
        batch, _ = next(iter(loader))
        assert type(batch) is transformers.BatchEncoding and batch.tokens(0)[0] == "a"

        stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        stream = stream.map(lambda row: {"number": row["number"] + 100})
        options = dict(batch_size=2, collate_fn=collate)
        shuffled = stream.shuffle(seed=0, buffer_size=4)
        assert_same(shuffled, shuffled.set_epoch, **options).close()

        def new_loader():
            return safeloader.DataLoader(stream, num_workers=2, pickling="quiet", **options)

        loader = new_loader()
        batches = iter(loader)
        first = [plain(batch) for batch in itertools.islice(batches, 5)]
        safeloader.save(loader.state_dict(), "state.pt")
        rest = [plain(batch) for batch in batches]
        loader = new_loader()
        loader.load_state_dict(safeloader.load("state.pt"))
        assert [plain(batch) for batch in loader] == rest and len(rest) == 7
        assert [plain(batch) for batch in loader] == first + rest
        print("OK")
    """
    assert "SafeLoaderWarning" not in launch(folder, source).stderr


def test_webdataset(folder):
    source = """
        import numpy as np, torch, webdataset
        from comparing import assert_same

        with webdataset.ShardWriter("shard%d.tar", maxcount=5, verbose=0) as writer:
            for n in range(20):
                pixels = np.random.default_rng(n).integers(0, 256, (8, 8, 3), np.uint8)
                writer.write({"__key__": f"{n:02}", "png": pixels, "cls": n})
        shards = (
            webdataset.WebDataset("shard{0..3}.tar", shardshuffle=4, detshuffle=True, seed=1)
            .decode("torchrgb")
            .to_tuple("png", "cls")
            .map_tuple(lambda image: image + torch.rand(()), lambda label: label)
            .batched(3)
        )
        loader = assert_same(shards, batch_size=None)
        assert sorted(n for _, labels in loader for n in labels.tolist()) == list(range(20))
        print("OK")
    """
    assert "SafeLoaderWarning" not in launch(folder, source).stderr


def test_h5py_and_lmdb_opened_lazily(folder):
    source = """
        import h5py, lmdb, numpy as np, pytest, torch, safeloader
        from comparing import assert_same

        class Records(torch.utils.data.Dataset):
            def __init__(self):
                self.arrays = self.labels = None

            def __len__(self):
                return 12

            def __getitem__(self, index):
                if self.arrays is None:
                    self.arrays = h5py.File("arrays.h5", "r")
                    self.labels = lmdb.open("labels", readonly=True, lock=False)
                with self.labels.begin() as transaction:
                    return self.arrays["x"][index], transaction.get(b"%d" % index).decode()

        with h5py.File("arrays.h5", "w") as file:
            file["x"] = np.arange(12 * 5.0).reshape(12, 5)
        with lmdb.open("labels") as labels, labels.begin(write=True) as transaction:
            for n in range(12):
                transaction.put(b"%d" % n, b"label %d" % n)
        records = Records()
        loader = assert_same(records, batch_size=3, shuffle=True)

        records[0]
        assert sum(len(labels) for _, labels in loader) == 12
        with pytest.raises(safeloader.PicklabilityError) as caught:
            safeloader.DataLoader(records, num_workers=1, pickling="strict")
        found = [finding.path for finding in caught.value.report.findings]
        assert found == ["dataset.arrays", "dataset.labels"], found
        print("OK")
    """
    assert "SafeLoaderWarning" not in launch(folder, source).stderr


def test_torchdatas_loader_with_the_context(folder):
    source = """
        import collections, threading
        import pytest, torch, safeloader
        from torchdata.stateful_dataloader import StatefulDataLoader

        Position = collections.namedtuple("Position", "at")

        class Counting(torch.utils.data.IterableDataset):
            def __init__(self):
                self.at, self.transform = 0, lambda n: threading.Lock() if n == 5 else -n

            def __iter__(self):
                while self.at < 6:
                    self.at += 1
                    yield self.transform(self.at - 1)

            def state_dict(self):
                return {"position": Position(self.at)}

            def load_state_dict(self, state):
                self.at = state["position"].at

        context = safeloader.get_context()
        options = dict(num_workers=1, multiprocessing_context=context)
        loader = StatefulDataLoader(Counting(), None, **options)
        batches = iter(loader)
        assert [next(batches), next(batches)] == [0, -1]
        loader.load_state_dict(loader.state_dict())
        batches = iter(loader)
        assert [next(batches) for _ in range(3)] == [-2, -3, -4]
        with pytest.raises(safeloader.PicklabilityError, match="lock"):
            next(batches)
        print("OK")
    """
    assert launch(folder, source).stderr.count("dataset.transform: a lambda") == 1
