"""The loaders of data libraries, unchanged, under `safeloader run`. One process runs them all."""

import json

import pytest
from launching import COMPARE, RUN, launch
from programs import write

DATA = """
    import numpy as np
    import torch
    from PIL import Image
    from compare import worker

    class Eight(torch.utils.data.Dataset):
        def __len__(self):
            return 8

    class Images(Eight):
        def __getitem__(self, index):
            pixels = np.random.default_rng(index).integers(256, size=(24, 24, 3), dtype="uint8")
            return self.transform(Image.fromarray(pixels)), worker()

    class Graphs(Eight):
        def __getitem__(self, index):
            from torch_geometric.data import Data

            edges = torch.randint(index + 1, (2, 3))
            return Data(x=torch.rand(index + 1, 1), edge_index=edges, worker=worker())

    class Numbers(Eight):
        def __getitem__(self, index):
            return index, worker()

    def with_worker(sample):
        return {**sample, "worker": worker()}
"""
PROGRAM = """
    import json, random, traceback, warnings
    import numpy as np
    import torch
    from compare import as_under_fork, worker
    import data

    def compare(build, read, workers=1):
        def job():
            for seed in (torch.manual_seed, np.random.seed, random.seed):
                seed(0)
            loader = build()
            parts = [read(batch) for _ in range(2) for batch in loader]
            return [x.tolist() for x, _ in parts], [n for _, ns in parts for n in ns.tolist()]

        as_under_fork(job, workers)

    def timm_create_loader(**options):
        from timm.data import create_loader

        options |= dict(is_training=True, device=torch.device("cpu"), num_workers=1)
        compare(lambda: create_loader(data.Images(), (3, 8, 8), 4, **options), tuple)

    def timm_without_persistent_workers():
        timm_create_loader(persistent_workers=False, use_prefetcher=False)

    def timm_multi_epochs():
        timm_create_loader(use_multi_epochs_loader=True, persistent_workers=False)

    def torch_geometric():
        from torch_geometric.loader import DataLoader

        read = lambda batch: (torch.cat([batch.x[:, 0], batch.edge_index[0]]), batch.worker)
        compare(lambda: DataLoader(data.Graphs(), 4, shuffle=True, num_workers=1), read)

    def monai():
        from monai import transforms
        from monai.data import DataLoader, Dataset, ThreadDataLoader

        def build(cls):
            steps = [transforms.RandGaussianNoised("image", prob=1), data.with_worker]
            items = [{"image": torch.full((1, 2, 2), float(n))} for n in range(8)]
            dataset = Dataset(items, transforms.Compose(steps).set_random_state(0))
            return cls(dataset, batch_size=4, shuffle=True, num_workers=1)

        for cls in (DataLoader, ThreadDataLoader):
            compare(lambda: build(cls), lambda batch: (batch["image"], batch["worker"]))

    def webdataset():
        import webdataset as wds

        with wds.ShardWriter("shard-%d.tar", maxcount=4, verbose=0) as writer:
            for n in range(16):
                writer.write({"__key__": str(n), "cls": n})

        def build():
            rows = wds.WebDataset("shard-{0..3}.tar", shardshuffle=False).decode()
            rows = rows.map(data.with_worker).to_tuple("cls", "worker")
            rows = rows.map_tuple(lambda n: n + random.random(), int)
            return wds.WebLoader(rows, batch_size=2, num_workers=2)

        compare(build, tuple, workers=2)

    def with_own_engine(build, name):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batches = [batch for batch in build()]
        said = [str(w.message) for w in caught if "engine of its own" in str(w.message)]
        assert len(said) == 1 and name in said[0] and "warm workers" in said[0], said
        numbers, workers = (torch.cat(part).tolist() for part in zip(*batches))
        assert numbers == list(range(8)) and min(workers) > 0, (numbers, workers)

    def fastai():
        from fastai.data.load import DataLoader

        with_own_engine(lambda: DataLoader(data.Numbers(), bs=4, num_workers=1), "fastai")

    def litdata():
        import litdata
        from litdata.streaming import Cache

        cache = Cache("chunks", chunk_size=4)
        for n in range(8):
            cache[n] = n
        cache.done()
        cache.merge()
        rows = litdata.StreamingDataset("chunks", transform=lambda n: (n, worker()))
        build = lambda: litdata.StreamingDataLoader(rows, batch_size=4, num_workers=1)
        with_own_engine(build, "litdata")

    failures = {}
    for name in NAMES:
        try:
            failures[name] = globals()[name]()
        except Exception:
            failures[name] = traceback.format_exc()
    with open("failures.json", "w") as file:
        json.dump(failures, file)
    print("OK")
"""
NAMES = [
    *("timm_create_loader", "timm_without_persistent_workers", "timm_multi_epochs"),
    *("torch_geometric", "monai", "webdataset", "fastai", "litdata"),
]


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    write(folder / "compare.py", COMPARE)
    write(folder / "data.py", DATA)
    selected = [x.callspec.params["name"] for x in request.session.items if x.path == request.path]
    launch(folder, PROGRAM.replace("NAMES", repr(selected)), *RUN, "--pickling=quiet")
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_library(failures, name):
    assert failures[name] is None, failures[name]
