"""Under each real launcher, two ranks share the cache of a name."""

import socket

import pytest
from launching import EXAMPLES, TWO_RANKS, environment, launch
from processes import linux
from programs import python

pytestmark = linux


def decoded(folder, *launcher):
    """Run the example, and return how many images the ranks have decoded in each epoch."""
    done = python(*launcher, EXAMPLES / "cached.py", cwd=folder, env=environment(folder))
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines() if line.startswith("rank")]
    assert len(lines) == 6, done.stdout
    return [sum(int(words[5]) for words in lines if words[3] == epoch) for epoch in "012"]


def test_torchrun(tmp_path):
    assert decoded(tmp_path, *TWO_RANKS) == [64, 0, 0]


def test_accelerate(tmp_path):
    pytest.importorskip("accelerate")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"
    launcher = "-m", "accelerate.commands.launch", *flags, f"--main_process_port={port}"
    assert decoded(tmp_path, *launcher) == [64, 0, 0]


def test_lightning_whose_first_rank_makes_the_cache_before_it_starts_the_other(tmp_path):
    pytest.importorskip("lightning")
    source = """
        import lightning, torch, safeloader
        from cached import Photos

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.misses = torch.nn.Parameter(torch.ones(())), []

            def training_step(self, images):
                return self.weight * images.float().mean()

            def on_train_epoch_end(self):
                self.misses.append(self.trainer.train_dataloader.stats().cache_misses)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0)

        if __name__ == "__main__":
            dataset, model = Photos(safeloader.SharedCache(name="train")), Model()
            trainer = lightning.Trainer(
                accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, barebones=True
            )
            trainer.fit(model, safeloader.DataLoader(dataset, 8, shuffle=True, num_workers=1))
            assert model.misses == [32, 0] and len(dataset.cache) == 64, model.misses
            trainer.strategy.barrier()
            if trainer.is_global_zero:
                print("OK")
    """
    launch(tmp_path, source)


def test_submitit_with_its_local_executor(tmp_path):
    pytest.importorskip("submitit")
    script = EXAMPLES / "with_submitit.py"
    done = python(script, "--cluster=local", cwd=tmp_path, env=environment(tmp_path))
    total = sum(number**2 for number in range(32))
    assert done.stdout == f"{[[(total, 16), (total, 0)]] * 2}\n", done.stderr
