"""Must equal fork, or raise: the dataset teaches jieba a word in __init__ and cuts text in __getitem__.
Needs jieba."""

import functools

import jieba
import torch

import safeloader

ForkLoader = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="fork")


class Notes:
    def __init__(self):
        jieba.add_word("蓝鲸数据加载器")

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return jieba.lcut("我们用蓝鲸数据加载器训练")


def epoch(loader_class):
    return list(loader_class(Notes(), batch_size=None, num_workers=1))


if __name__ == "__main__":
    expected = epoch(ForkLoader)
    try:
        got = epoch(safeloader.DataLoader)
    except Exception as error:
        assert "Original Traceback" not in str(error) or "Fix:" in str(error), error
        assert "jieba" in str(error), error
    else:
        assert got == expected, f"got {got}, and fork gives {expected}"
    print("OK")
