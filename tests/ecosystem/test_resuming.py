"""Hugging Face's streams, and loaders under Lightning, resume without losing a sample."""

import itertools
import os

import pytest
import torch
import toys

datasets = pytest.importorskip("datasets")
WORKERS = [{"num_workers": 0}, {"num_workers": 1, "persistent_workers": True}]
each_kind = pytest.mark.parametrize("workers", WORKERS, ids=str)


def rows():
    for n in range(60):
        yield {"n": n}


def numbers(batch):
    return [row["n"] for row in batch]


def plain():
    return datasets.IterableDataset.from_generator(rows)


def shuffled():
    return plain().shuffle(seed=0, buffer_size=16)


class Holding(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.parts = {"train": [make()]}

    def __iter__(self):
        yield from self.parts["train"][0]

    def state_dict(self):
        return self.parts["train"][0].state_dict()

    def load_state_dict(self, state):
        self.parts["train"][0].load_state_dict(state)


class Building(torch.utils.data.IterableDataset):
    """It has no stream until it is iterated."""

    def __init__(self, make):
        self.make, self.stream, self.state = make, None, None

    def __iter__(self):
        self.stream, state, self.state = self.make(), self.state, None
        if state:
            self.stream.load_state_dict(state)
        yield from self.stream

    def state_dict(self):
        return self.stream and self.stream.state_dict()

    def load_state_dict(self, state):
        self.state = state


@each_kind
@pytest.mark.parametrize("wrap", [lambda make: make(), Holding, Building])
@pytest.mark.parametrize("make", [plain, shuffled])
def test_the_rest_of_the_epoch_and_the_next_are_whole(make, wrap, workers):
    first, second = (
        toys.loader(wrap(make), batch_size=5, collate_fn=numbers, **workers) for _ in range(2)
    )
    expected = list(first)
    assert list(itertools.islice(first, 5)) == expected[:5]
    state = first.state_dict()
    first.load_state_dict({})
    second.load_state_dict(state)
    assert list(second) == expected[5:] and list(second) == expected
    second.load_state_dict(state)
    abandoned = iter(second)
    assert next(abandoned) == expected[5] and list(second) == expected


def test_a_dead_workers_shuffle_buffer_is_not_lost(tmp_path):
    def collate(batch):
        if numbers(batch) == expected[6] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(3)
        return numbers(batch)

    options = {"batch_size": 5, "num_workers": 1, "max_restarts": 1}
    expected = list(toys.loader(shuffled(), collate_fn=numbers, **options))
    with pytest.warns(match="takes its place"):
        assert list(toys.loader(shuffled(), collate_fn=collate, **options)) == expected


def test_trust_goes_on_from_the_state_and_loses_the_buffer():
    first, second = (
        toys.loader(shuffled(), batch_size=5, collate_fn=numbers, num_workers=0, resume="trust")
        for _ in range(2)
    )
    seen = list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    got = [n for batch in [*seen, *second] for n in batch]
    assert len(set(got)) == len(got) < 60


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [toys.Stream, toys.StatefulStream])
@pytest.mark.parametrize("steps", [4, 5])
def test_lightning_resumes_at_the_batch_that_it_had_fetched_ahead(tmp_path, kind, workers, steps):
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, number):
            seen.extend(batch.tolist())
            return 2 * self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint, **limits):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "step", every_n_train_steps=steps
        )
        trainer = lightning.Trainer(accelerator="cpu", callbacks=[saver], logger=False, **limits)
        loader = toys.loader(kind().fill(length=11), batch_size=2, num_workers=workers)
        trainer.fit(Model(), loader, ckpt_path=checkpoint)

    fit(None, max_steps=steps)
    fit(tmp_path / "step.ckpt", max_epochs=1)
    assert seen == list(range(11))
