"""Two ways to use safeloader with the Trainer of transformers.

    python examples/with_transformers.py

`ShardedTrainer` trains from safeloader's own engine. `Arguments` is for the loaders that the
Trainer builds itself, which can be given safeloader's context.
"""

import itertools
import tempfile

import torch
import transformers
from torch.utils.data import DistributedSampler

import safeloader


class Arguments(transformers.TrainingArguments):
    def to_dict(self):
        """Loggers turn this into JSON, which cannot hold a context."""
        return {**super().to_dict(), "dataloader_multiprocessing_context": "spawn"}


class SkippingSampler(DistributedSampler):
    skip = 0

    def __iter__(self):
        return itertools.islice(super().__iter__(), self.skip, None)

    def __len__(self):
        return super().__len__() - self.skip


class EpochLoader(safeloader.DataLoader):
    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


class ShardedTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        args = self.args
        return EpochLoader(
            self.train_dataset,
            batch_size=args.train_batch_size,
            sampler=SkippingSampler(
                self.train_dataset, args.world_size, args.process_index, seed=args.seed
            ),
            num_workers=args.dataloader_num_workers,
            collate_fn=self.data_collator,
            drop_last=args.dataloader_drop_last,
            device=args.device,
        )

    def get_resumed_dataloader(self, dataloader, num_batches):
        rest = self.get_train_dataloader()
        rest.sampler.skip = num_batches * rest.batch_size
        return rest


def tiny_model():
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def main():
    tokens = torch.randint(64, (64, 8), generator=torch.Generator().manual_seed(0))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    with tempfile.TemporaryDirectory() as folder:
        args = Arguments(
            folder,
            report_to="none",
            dataloader_num_workers=1,
            dataloader_multiprocessing_context=safeloader.get_context(),  # for evaluation
        )
        ShardedTrainer(tiny_model(), args, train_dataset=dataset).train()


if __name__ == "__main__":
    main()
