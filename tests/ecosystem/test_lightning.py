"""Lightning's Trainer: the loaders that it rebuilds, warm workers, and checkpoints."""

import pytest
from launching import COMPARE, RUN, launch
from programs import write

DATA = """
    import os
    import torch

    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.transform = lambda index: index

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return self.transform(index), torch.rand(()), os.getpid()

    DATASET = Noisy()
    OWN = dict(device="cpu", pickling="quiet", import_script=False, max_restarts=7, max_skipped=2)
"""
MODEL = """
    import lightning, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from data import DATASET, OWN

    def make_loader(workers):
        import safeloader  # perhaps for the first time

        generator = torch.Generator().manual_seed(1)
        return safeloader.DataLoader(
            DATASET, 2, shuffle=True, num_workers=workers, generator=generator, timeout=200, **OWN
        )

    class Model(lightning.LightningModule):
        def __init__(self, workers):
            super().__init__()
            self.layer, self.workers = torch.nn.Linear(1, 1), workers
            self.steps, self.pids = [], set()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def train_dataloader(self):
            return make_loader(self.workers)

        def training_step(self, batch, _):
            indices, noise, pids = batch
            self.steps.append((self.current_epoch, indices.tolist(), noise.tolist()))
            self.pids.update(pids.tolist())
            return self.layer(noise[:, None]).sum()

        def on_train_end(self):
            loader = self.trainer.train_dataloader
            assert type(loader).__module__.startswith("safeloader")
            assert {name: getattr(loader, name) for name in OWN} == OWN
            assert (loader.num_workers, loader.timeout) == (self.workers, 200)
            assert len(self.pids) == self.workers, "workers were not kept warm"
            if self.trainer.world_size > 1:
                assert isinstance(loader.sampler, torch.utils.data.DistributedSampler)
                for epoch in self.epochs_seen_whole():
                    own = [n for at, indices, _ in self.steps if at == epoch for n in indices]
                    assert sorted(self.all_gather(torch.tensor(own)).flatten()) == list(range(16))

        def epochs_seen_whole(self):
            return {epoch for epoch, *_ in self.steps if epoch > self.steps[0][0]}

    def fit(workers, loader=None, start=None, saves=False, **options):
        callbacks = [
            ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1),
            ModelCheckpoint("saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
        ]
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=saves,
            callbacks=callbacks if saves else [],
            **options,
        )
        model = Model(workers)
        if loader is not None:
            model.train_dataloader = None
        trainer.fit(model, loader, ckpt_path=start and f"saved/{start}.ckpt")
        return model
"""
ROWS = """
    import torch
    from compare import worker

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index / 8 + torch.rand(()), worker()
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "data.py", DATA)
    write(tmp_path / "model.py", MODEL)
    return tmp_path


def test_one_process_resumes_exactly(folder):
    source = """
        import lightning
        from model import fit, make_loader

        whole = fit(2, saves=True)
        assert len(whole.steps) == 24 and whole.steps[0][1:] != whole.steps[8][1:]
        for start, done in (("step=10", 10), ("step=16", 16)):
            resumed = fit(2, start=start)
            assert resumed.steps == whole.steps[done:], (start, resumed.steps, whole.steps[done:])
            assert resumed.layer.weight == whole.layer.weight
            assert resumed.pids == whole.pids

        resumed = fit(2, start="epoch=0")  # from this one, Lightning loads no loader's state
        assert [step[0] for step in resumed.steps] == [1] * 8 + [2] * 8
        assert sorted(n for step in resumed.steps[:8] for n in step[1]) == list(range(16))

        whole.predict_step = lambda batch, *_: batch[2].tolist()
        trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        assert set(sum(trainer.predict(whole, make_loader(2)), [])) == whole.pids
        wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(make_loader(2))
        assert {pid for *_, pids in wrapped for pid in pids.tolist()} == whole.pids
        print("OK")
    """
    assert "SafeLoaderWarning" not in launch(folder, source).stderr


def test_two_ranks_keep_every_argument_and_resume(folder):
    source = """
        import sys
        from model import fit, make_loader

        ranks = dict(devices=2, strategy="ddp")
        assert "safeloader" not in sys.modules  # so its class is made inside Lightning's hook
        whole = fit(1, saves=True, **ranks)
        rank = whole.global_rank
        assert len(whole.steps) == 12

        def compared(steps):  # only the rank that saved has its random draws restored
            return [step[:2] if rank else step for step in steps]

        for start, done, loader in (("step=6", 6, None), ("step=8", 8, make_loader(1))):
            resumed = fit(1, loader, start, **ranks)
            assert compared(resumed.steps) == compared(whole.steps[done:]), (start, resumed.steps)
        sys.stdout.write("OK\\n")
    """
    assert "SafeLoaderWarning" not in launch(folder, source).stderr


def test_spawned_ranks(folder):
    source = """
        import safeloader  # before torch
        from model import fit

        if __name__ == "__main__":
            fit(1, devices=2, strategy="ddp_spawn")
            print("OK")
    """
    assert "SafeLoaderWarning" not in launch(folder, source).stderr


def test_an_unchanged_script_with_two_ranks_under_run(folder):
    write(folder / "compare.py", COMPARE)
    write(folder / "rows.py", ROWS)
    source = """
        import sys
        import lightning, torch
        from compare import as_under_fork
        from rows import Rows

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.losses, self.workers = torch.nn.Linear(1, 1), [], []

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

            def train_dataloader(self):
                return torch.utils.data.DataLoader(Rows(), 2, shuffle=True, num_workers=1)

            def training_step(self, batch, _):
                loss = self.layer(batch[0][:, None]).square().mean()
                self.losses.append(loss.item())
                self.workers += batch[1].tolist()
                return loss

        def fit():
            lightning.seed_everything(0, workers=True)
            model = Model()
            options = dict(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
            lightning.Trainer(max_epochs=3, **options).fit(model)
            return model.losses, model.workers

        assert len(as_under_fork(fit)) == 6
        torch.distributed.barrier()
        sys.stdout.write("OK\\n")
    """
    stderr = launch(folder, source, *RUN).stderr
    assert stderr.count("safeloader: ") == 1 and "SafeLoaderWarning" not in stderr, stderr
    assert "program.py:15: torch's DataLoader of Rows, the longest of 3 epochs" in stderr
