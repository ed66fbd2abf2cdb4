"""accelerate and transformers, which put a loader of torch's in the place of ours."""

from launching import TWO_RANKS, launch
from programs import write

DATA = """
    import os, sys
    import torch

    class Tokens(torch.utils.data.Dataset):
        def __init__(self):
            self.encode = lambda index: torch.full((4,), index)

        def __len__(self):
            return 16

        def __getitem__(self, index):
            assert "safeloader._workers.cuda_guard" in sys.modules, "not a worker of ours"
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and torch.utils.data.get_worker_info()
            return {"input_ids": self.encode(index), "labels": self.encode(index)}

    def from_all_ranks(numbers):
        parts = [None, None]
        torch.distributed.all_gather_object(parts, numbers)
        return sorted(parts[0] + parts[1])
"""


def test_accelerate(tmp_path):
    write(tmp_path / "data.py", DATA)
    source = """
        import sys
        import accelerate, torch, safeloader
        import with_accelerate
        from data import Tokens, from_all_ranks

        def numbers(batches):
            return [n for batch in batches for n in batch["input_ids"][:, 0].tolist()]

        accelerator, dataset = accelerate.Accelerator(cpu=True), Tokens()
        ours = safeloader.DataLoader(dataset, 2, shuffle=True, num_workers=1)
        model = torch.nn.Embedding(16, 1)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), lr=0.1), ours
        )
        assert not isinstance(loader, safeloader.DataLoader)
        assert loader.multiprocessing_context is safeloader.get_context()
        seen, before = [], model.module.weight.clone()
        for batch in loader:
            accelerator.backward(model(batch["input_ids"]).sum())
            optimizer.step()
            seen.append(batch)
        assert from_all_ranks(numbers(seen)) == list(range(16))
        assert (model.module.weight != before).all()

        options = dict(batch_size=2, num_workers=1, pickling="quiet")
        loader = with_accelerate.sharded_loader(accelerator, dataset, **options)
        batches = iter(loader)
        first = [next(batches)]
        accelerator.save_state("saved")
        rest = numbers(batches)
        assert from_all_ranks(numbers(first) + rest) == list(range(16))
        accelerator.wait_for_everyone()
        accelerator.load_state("saved")
        assert numbers(loader) == rest
        with_accelerate.main()
        accelerator.wait_for_everyone()
        sys.stdout.write("OK\\n")
    """
    stderr = launch(tmp_path, source, *TWO_RANKS).stderr
    assert stderr.count("SafeLoaderWarning") == stderr.count("dataset.encode: a lambda") == 2


def test_transformers(tmp_path):
    write(tmp_path / "data.py", DATA)
    source = """
        import json, sys
        import torch, transformers, safeloader
        from data import Tokens, from_all_ranks
        from with_transformers import Arguments, ShardedTrainer, tiny_model

        dataset = Tokens()

        def train(kind, epochs, start=None):
            args = Arguments(
                "saved",
                use_cpu=True,
                report_to="none",
                disable_tqdm=True,
                num_train_epochs=epochs,
                per_device_train_batch_size=2,
                save_steps=5,
                dataloader_num_workers=1,
                dataloader_multiprocessing_context=safeloader.get_context(),
            )
            assert json.loads(args.to_json_string())["dataloader_num_workers"] == 1
            model, seen = tiny_model(), []
            model.transformer.wte.register_forward_pre_hook(
                lambda _, inputs: seen.extend(inputs[0][:, 0].tolist())
            )
            collate = lambda samples: torch.utils.data.default_collate(samples)
            trainer = kind(model, args, data_collator=collate, train_dataset=dataset)
            trainer.train(resume_from_checkpoint=start)
            torch.distributed.barrier()
            return seen

        assert from_all_ranks(train(transformers.Trainer, 1)) == list(range(16))
        whole = train(ShardedTrainer, 3)
        epochs = whole[:8], whole[8:16], whole[16:]
        assert [from_all_ranks(epoch) for epoch in epochs] == [list(range(16))] * 3
        assert epochs[0] != epochs[1] != epochs[2]
        assert train(ShardedTrainer, 3, "saved/checkpoint-5") == whole[10:]
        torch.distributed.barrier()
        sys.stdout.write("OK\\n")
    """
    assert "dataset.encode: a lambda" in launch(tmp_path, source, *TWO_RANKS).stderr
