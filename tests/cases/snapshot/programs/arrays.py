"""Memory is private, shared or mapped in a worker just as in a forked one."""

import mmap
import tempfile
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np
import pytest
import torch
from app.forked import ours, run_scenarios, scenario

import safeloader

LOOKUP = np.zeros(300_000)


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


@scenario
def edits_stay_private_and_changes_arrive():
    tensor = torch.zeros(4)

    def read():
        LOOKUP[:2] += 1
        return LOOKUP[:2].tolist(), tensor.add_(1).tolist()

    yield read
    yield read
    assert not LOOKUP.any() and not tensor.any() and not tensor.is_shared()
    LOOKUP[1], tensor[1] = 5, 5
    yield read


@scenario
def views_stay_views():
    array = np.arange(24.0).reshape(4, 6)
    tensor = torch.from_numpy(array)
    views = array[::-1, 1::2], array.T, tensor[1:, 2], tensor.numpy()[2]

    def read():
        array[...] += 1
        return [view.tolist() for view in views], array.T.flags.f_contiguous

    yield read


@scenario
def every_sort_of_array():
    tagged = np.arange(3).view(Tagged)
    tagged.tag = "tag"
    arrays = [
        *(np.array(3), np.empty((0, 2)), np.array(["a", "bc"]), np.array([{}, None])),
        *(np.array(["2020-01-01"], "M8[D]"), np.arange(3, dtype=">i2"), np.ma.masked),
        np.rec.array([(1, 2.0)], names="a,b"),
        np.ma.array([1, 2], mask=[0, 1], fill_value=9),
        np.broadcast_to(np.arange(2), (3, 2)),
        np.frombuffer(b"abcd", np.uint8),
    ]
    yield lambda: (arrays, [each.flags.writeable for each in arrays], tagged, tagged.tag)
    tensors = [
        *(torch.empty(0), torch.ones(2, dtype=torch.bfloat16), torch.ones(1).expand(3)),
        *(torch.eye(2).to_sparse(), torch.tensor([1j]).conj(), torch.empty(2, device="meta")),
        torch.ones(2, requires_grad=True),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged).unbind(),
    ]
    yield lambda: tensors
    scratch = torch.zeros(2)
    yield lambda: scratch.resize_(3).fill_(1)


@scenario
def modules_and_generators():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.Linear(2, 2))
    network[2].weight = network[0].weight
    network[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    generators = torch.Generator().manual_seed(1), np.random.default_rng(1)
    yield lambda: (network(torch.ones(2)).tolist(), network[2].weight is network[0].weight)
    network.eval()
    yield lambda: network(torch.ones(2)).tolist()
    yield lambda: (torch.rand(1, generator=generators[0]), generators[1].random())


@scenario
def tables_of_libraries():
    pandas, pyarrow, sparse = map(pytest.importorskip, ["pandas", "pyarrow", "scipy.sparse"])
    frame = pandas.DataFrame({"x": [1.0, 2.0], "name": ["a", "b"]}, index=[3, 4])
    frame["kind"] = frame["name"].astype("category")
    frame["day"] = pandas.to_datetime(["2020-01-01", None], utc=True)
    table, matrix = pyarrow.table({"x": [[1], [2, 3]]}).slice(1), sparse.eye(3).tocsr()

    def read():
        frame.loc[3, "x"] += 1
        matrix.data *= 2
        return frame.to_dict(), table.to_pylist(), matrix[1].toarray()

    yield read
    yield read


@scenario
def mapped_files():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "array.npy")
        np.save(path, np.arange(100_000))
        readable, writable, private = (np.load(path, mmap_mode=mode) for mode in ("r", "r+", "c"))
        part, tensor = readable[5000::2], torch.from_numpy(writable[7:])
        private[1] = -1
        yield lambda: (part[:2], part.flags.writeable, tensor[:2], private[:2].tolist())
        ours(lambda: tensor.add_(1).numel())
        assert readable[6:8].tolist() == [6, 9], readable


@scenario
def shared_memory_stays_shared():
    context = torch.multiprocessing.get_context("spawn")
    tensor, raw = torch.zeros(4).share_memory_(), context.RawArray("d", 2)
    value, lock, queue = context.Value("i", 0), context.Lock(), context.Queue()
    block = shared_memory.SharedMemory(create=True, size=16)
    arrays = [tensor.numpy()[2:], np.frombuffer(raw), np.ndarray(2, float, block.buf)]

    def read():
        with lock:
            value.value += 1
        queue.put(value.value)
        tensor[0] += 1
        raw[1] += 1
        for array in arrays:
            array[0] += 1

    ours(read)
    ours(read)
    assert tensor.tolist() == [4, 0, 4, 0] and raw[:] == [4, 4] and arrays[2][0] == 4
    assert [queue.get(timeout=60) for _ in range(value.value)] == [1, 2, 3, 4]
    arrays.clear()
    block.unlink()


@scenario
def sharing_that_cannot_be_kept_is_reported():
    array = np.frombuffer(mmap.mmap(-1, 4096), np.uint8)
    with pytest.raises(safeloader.PicklabilityError, match="mmap"):
        ours(lambda: int(array[0]), pickling="warn")


if __name__ == "__main__":
    run_scenarios()
