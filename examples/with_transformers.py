"""The Trainer of transformers, with one line that puts its loaders on safeloader's engine.

    python examples/with_transformers.py

Without that line, `safeloader run examples/with_transformers.py` does the same.
"""

import tempfile

import torch
import transformers

import safeloader


def tiny_model():
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def main():
    safeloader.install()

    tokens = torch.randint(64, (64, 8), generator=torch.Generator().manual_seed(0))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            report_to="none",
            dataloader_num_workers=1,
            use_cpu=not torch.cuda.is_available(),
        )
        transformers.Trainer(tiny_model(), args, train_dataset=dataset).train()


if __name__ == "__main__":
    main()
