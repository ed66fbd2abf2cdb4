"""accelerate and transformers, which build loaders of torch's own, each on two ranks."""

import socket

import pytest
from launching import COMPARE, RUN, TWO_RANKS, launch
from programs import write

DATA = """
    import torch
    from compare import worker

    class Tokens(torch.utils.data.Dataset):
        def __init__(self, bad=None):
            self.encode = lambda index: torch.tensor([index, *torch.randint(64, (3,))])
            self.bad = bad

        def __len__(self):
            return 16

        def __getitem__(self, index):
            if index == self.bad:
                raise OSError("unreadable")
            tokens = self.encode(index)
            return {"input_ids": tokens, "labels": tokens, "worker": worker()}

    def numbers(batches):
        return [n for batch in batches for n in batch["input_ids"][:, 0].tolist()]

    def from_all_ranks(numbers):
        parts = [None, None]
        torch.distributed.all_gather_object(parts, numbers)
        return sorted(parts[0] + parts[1])
"""
TRAINING = """
    import torch, transformers
    from with_transformers import tiny_model

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.workers += inputs.pop("worker").tolist()
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            self.steps.append((inputs["input_ids"][:, 0].tolist(), loss.item()))
            return loss

    def train(dataset, start=None, cls=Trainer):
        args = transformers.TrainingArguments(
            "saved",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            num_train_epochs=3,
            per_device_train_batch_size=2,
            save_steps=5,
            save_strategy="no" if start else "steps",
            dataloader_num_workers=1,
            remove_unused_columns=False,
        )
        torch.manual_seed(0)
        collate = torch.utils.data.default_collate
        trainer = cls(tiny_model(), args, data_collator=collate, train_dataset=dataset)
        trainer.steps, trainer.workers = [], []
        trainer.train(resume_from_checkpoint=start)
        torch.distributed.barrier()
        return trainer.steps, trainer.workers
"""


@pytest.fixture
def folder(tmp_path):
    for name, source in {"compare": COMPARE, "data": DATA, "training": TRAINING}.items():
        write(tmp_path / f"{name}.py", source)
    return tmp_path


def test_a_prepared_loader_keeps_the_engine_without_install(folder):
    source = """
        import sys
        import accelerate, torch, safeloader
        import with_accelerate, with_transformers
        from data import Tokens, from_all_ranks, numbers
        from training import Trainer, train

        accelerator = accelerate.Accelerator(cpu=True)
        for workers in (1, 0):
            own = safeloader.DataLoader(Tokens(5), 2, True, num_workers=workers, max_skipped=1)
            loader = accelerator.prepare(own)
            epochs = [*loader], [*loader], [*accelerate.skip_first_batches(loader, 1)]
            for epoch in epochs[:2]:
                assert from_all_ranks(numbers(epoch)) == [n for n in range(16) if n != 5]
            assert len(epochs[2]) == 3
            (pid,) = {n for epoch in epochs for batch in epoch for n in batch["worker"].tolist()}
            assert (pid > 0) == bool(workers)

        class Preparing(Trainer):
            def get_train_dataloader(self):
                options = dict(num_workers=1, max_skipped=1, pickling="quiet")
                return self.accelerator.prepare(safeloader.DataLoader(Tokens(5), 2, **options))

        whole, pids = train(Tokens(), cls=Preparing)
        resumed, later = train(Tokens(), "saved/checkpoint-5", Preparing)
        assert [step[0] for step in resumed] == [step[0] for step in whole[5:]]
        assert len({*pids, *later}) == 1 and pids[0] > 0

        with_accelerate.main()
        with_transformers.main()
        torch.distributed.barrier()
        sys.stdout.write("OK\\n")
    """
    done = launch(folder, source, *TWO_RANKS)
    assert done.stderr.count("dataset.encode: a lambda") == 2, "once for each rank"
    assert "4 batches, 32 samples" in done.stdout


def test_unchanged_scripts_under_accelerate_launch(folder):
    source = """
        import sys
        import accelerate, torch
        from compare import as_under_fork
        from data import Tokens, from_all_ranks
        from training import train

        def with_accelerate():
            accelerator = accelerate.Accelerator(cpu=True)
            torch.manual_seed(0)
            loader = torch.utils.data.DataLoader(Tokens(), 2, shuffle=True, num_workers=1)
            loader = accelerator.prepare(loader)
            batches = [*loader, *loader, *accelerate.skip_first_batches(loader, 2)]
            workers = [n for batch in batches for n in batch["worker"].tolist()]
            return [batch["input_ids"].tolist() for batch in batches], workers

        def with_trainer():
            whole, workers = train(Tokens())
            resumed, later = train(Tokens(), "saved/checkpoint-5")
            assert [step[0] for step in resumed] == [step[0] for step in whole[5:]]
            return whole + resumed, workers + later

        as_under_fork(with_accelerate)
        steps = as_under_fork(with_trainer)
        assert from_all_ranks([n for ns, _ in steps[:4] for n in ns]) == list(range(16))
        sys.stdout.write("OK\\n")
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ranks = "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"
    stderr = launch(folder, source, *RUN, "accelerate", "launch", *ranks).stderr
    assert stderr.count("safeloader: program.py:10: torch's DataLoader of Tokens, the") == 1, stderr
    assert "never iterated" not in stderr
