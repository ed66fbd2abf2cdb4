"""`save` writes a small, portable torch file, and never spoils the old one."""

import errno
import io
import os
import pickle
import stat
import sys
import threading
import time
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import python, write
from tensor_samples import describe, tensors

from safeloader import load, save
from safeloader._checkpoint import drafts

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


def round_trip(value, **options):
    """Read back by torch itself."""
    file = io.BytesIO()
    save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


class Image(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:Validating sparse")
@pytest.mark.parametrize("name", tensors())
def test_every_tensor(name):
    tensor = tensors()[name]
    weights_only = not tensor.is_nested  # torch 2.16 asks for trust to build a nested tensor
    assert describe(round_trip(tensor, weights_only=weights_only)) == describe(tensor)


def test_a_jagged_tensor():
    rows = [torch.ones(2, 3), torch.zeros(1, 3)]
    file = io.BytesIO()
    save(torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True), file)
    loaded = load(io.BytesIO(file.getvalue()), trusted=True)
    assert loaded.requires_grad and loaded.values().equal(torch.cat(rows))


def test_all_but_leaves_are_detached_wherever_they_sit():
    leaf = torch.ones(3, requires_grad=True)
    image = (leaf * 2).as_subclass(Image)
    image.mask = leaf * 3
    loaded = round_trip(types.SimpleNamespace(leaf=leaf, image=image), weights_only=False)
    found = [loaded.leaf, loaded.image, loaded.image.mask]
    assert [(x[0].item(), x.requires_grad) for x in found] == [(1, True), (2, False), (3, False)]
    assert type(loaded.image) is Image and leaf.requires_grad and image.grad_fn


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_leaf_needs_a_gradient_as_after_torchs_save(mode):
    grid = torch.ones(4, 4)
    leaves = [grid[0], grid[:, 1], grid[:0], grid.as_subclass(Image).detach(), grid.to("meta")]
    file, saved = io.BytesIO(), [grid, *(leaf.requires_grad_() for leaf in leaves)]
    with mode():
        save(saved, file)
    torch.save(saved, by_torch := io.BytesIO())
    ours, torchs = (load(io.BytesIO(each.getvalue()), trusted=True) for each in (file, by_torch))
    assert [x.requires_grad for x in ours] == [False] + [True] * 5 and not grid.requires_grad
    assert [x.is_leaf for x in ours] == [x.is_leaf for x in torchs]


def test_a_model_keeps_its_ties_and_can_still_learn():
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.LazyLinear(1)
    )
    model[1].weight = model[0].weight
    loaded = round_trip(model, weights_only=False)
    assert loaded[0].weight is loaded[1].weight and loaded[0].weight.requires_grad
    state = round_trip(model[:2].state_dict())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: [x[5]],
        lambda x: [x[0], x[99]],
        lambda x: [x[:, 3], x[:, 4]],
        lambda x: [torch.nn.Parameter(x[7])],
        lambda x: [x[5].as_subclass(Image)],
        lambda x: [x[:0]],
        lambda x: [x[1], x[1].view(torch.int32)],
        lambda x: [torch.quantize_per_tensor(x, 100.0, 0, torch.quint8)[3]],
    ],
)
def test_views_are_cut_to_their_own_bytes(cut):
    views = cut(torch.arange(10000.0).view(100, 100))
    loaded = round_trip(views, weights_only=False)
    assert list(map(describe, loaded)) == list(map(describe, views))
    assert [x.untyped_storage().nbytes() for x in loaded] == [x.nbytes for x in views]


layouts = st.tuples(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), max_size=3), st.integers(0, 40)
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(layouts, min_size=1, max_size=4))
def test_elements_that_were_shared_stay_shared(layouts):
    base = torch.arange(100)
    views = [
        base.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
        for axes, offset in layouts
    ]
    loaded = round_trip(views)
    assert [x.tolist() for x in loaded] == [x.tolist() for x in views]
    addresses = {}
    for tensor in loaded:
        storage = torch.empty(0, dtype=torch.int64).set_(tensor.untyped_storage())
        places = (torch.arange(len(storage)) * 8 + storage.data_ptr()).as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )
        for value, place in zip(tensor.flatten().tolist(), places.flatten().tolist(), strict=True):
            assert addresses.setdefault(value, place) == place


class Fresh:
    """Makes its state anew each time that it is pickled."""

    calls = 0

    def __getstate__(self):
        Fresh.calls += 1
        return {"row": torch.full((50, 4), Fresh.calls)[1], "call": Fresh.calls}


def test_tensors_made_during_pickling():
    for each in round_trip([Fresh() for _ in range(20)], weights_only=False):
        assert each.row.tolist() == [each.call] * 4 and each.row.untyped_storage().nbytes() == 32


def test_a_failed_save_leaves_only_the_old_file(tmp_path):
    path = tmp_path / "modèle.pt"
    save(1, path)
    with pytest.raises(pickle.PicklingError, match=r"obj\[1\].*lock"):
        save([torch.ones(2), threading.Lock()], path)
    assert load(path) == 1 and os.listdir(tmp_path) == [path.name]


def test_what_cannot_be_pickled_is_named_with_its_path_and_the_line():
    class Local:
        pass

    model = torch.nn.Linear(2, 2)
    model.scale = lambda x: 2 * x
    for obj, path in (
        ({"step": 1, "model": model}, r"obj\['model'\]\.scale"),
        ([torch.ones(1), {"config": Local()}], r"obj\[1\]\['config'\]"),
        (lambda: 0, "obj"),
    ):
        pattern = rf"test_save.py:\d+: save cannot pickle {path}, .*\nFix: .*top level"
        with pytest.raises(pickle.PicklingError, match=pattern):
            save(obj, io.BytesIO())


@posix_only
def test_a_full_disk_or_a_kill_leaves_the_old_file(tmp_path):
    program = """
        import os, resource, signal, torch, safeloader
        safeloader.save("old", "model.pt")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        try:
            safeloader.save(torch.ones(1 << 20), "model.pt")
        except OSError as error:
            print(error.errno, error.filename, *sorted(os.listdir()), flush=True)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # now the write kills the process
        safeloader.save(torch.ones(1 << 20), "model.pt")
    """
    done = python(write(tmp_path / "train.py", program), cwd=tmp_path)
    assert done.stdout.split() == [str(errno.EFBIG), "model.pt", "model.pt", "train.py"], done
    assert done.returncode < 0 and load(tmp_path / "model.pt") == "old"
    assert len(os.listdir(tmp_path)) == 3
    save("new", tmp_path / "other.pt")
    assert sorted(os.listdir(tmp_path)) == ["model.pt", "other.pt", "train.py"]


def test_a_draft_that_is_being_written_is_left_alone(tmp_path):
    class SavesAnother:
        def __reduce__(self):
            save("inner", tmp_path / "model.pt")
            return str, ("outer",)

    save(SavesAnother(), tmp_path / "model.pt")
    assert load(tmp_path / "model.pt") == "outer" and os.listdir(tmp_path) == ["model.pt"]


def test_another_machines_draft_goes_only_once_it_is_old(tmp_path, monkeypatch):
    draft, unrelated = tmp_path / ".safeloader-00000000-999999999-00000000.tmp", tmp_path / ".a.tmp"
    draft.touch()
    unrelated.touch()
    save(1, tmp_path / "model.pt")
    assert draft.exists()
    monkeypatch.setattr(drafts, "_LEFT_AFTER", -1)
    save(1, tmp_path / "model.pt")
    assert not draft.exists() and unrelated.exists()


def test_a_large_folder_is_not_listed_for_every_save(tmp_path, monkeypatch):
    listed = []
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or ["a.pt"] * 3000)
    for _ in range(8):
        save(1, tmp_path / "model.pt")
    assert len(listed) == 2


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="needs root")
def test_the_owner_and_group_are_kept_or_the_new_group_gains_nothing(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    save(1, path := tmp_path / "model.pt")
    os.chown(path, 1234, 4321)
    path.chmod(0o664)
    os.utime(path, (0, 0))
    save(2, path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321) and path.stat().st_mtime > 0
    monkeypatch.setattr(os, "chown", refuse)
    save(3, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o644


@posix_only
def test_links_modes_and_pipes_are_kept(tmp_path):
    real, link, pipe = tmp_path / "real.pt", tmp_path / "latest.pt", tmp_path / "pipe"
    save(1, real)
    real.chmod(0o640)
    link.symlink_to(real)
    save(2, link)
    assert link.is_symlink() and load(real) == 2 and stat.S_IMODE(real.stat().st_mode) == 0o640
    os.mkfifo(pipe)
    writer = threading.Thread(target=save, args=(3, pipe))
    writer.start()
    assert load(pipe) == 3 and pipe.is_fifo()
    writer.join()


def test_a_reader_is_waited_for_and_then_named(tmp_path, monkeypatch):
    """Windows cannot replace an open file. Elsewhere that rule is imitated."""
    path, replace = tmp_path / "model.pt", os.replace

    def replace_unless_open(source, target):
        if not reader.closed:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    save(1, path)
    if sys.platform != "win32":
        monkeypatch.setattr(os, "replace", replace_unless_open)
    with open(path, "rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        with pytest.raises(PermissionError, match=r"is open.*unchanged\. Fix: close.*model\.pt"):
            save(2, path)
        assert load(path) == 1 and os.listdir(tmp_path) == [path.name]
        monkeypatch.setattr(time, "sleep", lambda seconds: reader.close())
        save(3, path)
    assert load(path) == 3


def test_short_writes_are_completed():
    class Trickle(io.BytesIO):
        def write(self, data):
            return super().write(data[:5])

    file = Trickle()
    save(torch.arange(9), file)
    assert load(io.BytesIO(file.getvalue())).equal(torch.arange(9))


def test_wrong_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"save\(obj, file\)"):
        save("model.pt", {"w": 1})
    with pytest.raises(FileNotFoundError, match=r"model\.pt'"):
        save(1, tmp_path / "missing" / "model.pt")


def test_a_folders_path_is_refused(tmp_path):
    with pytest.raises(OSError, match="nothing was saved"):
        save(1, f"{tmp_path / 'runs'}{os.sep}")
    assert not [*tmp_path.iterdir()]


def test_trust_is_not_given_by_a_string(tmp_path):
    save(1, tmp_path / "run.pt")
    with pytest.raises(TypeError, match="trusted='false' is not a bool"):
        load(tmp_path / "run.pt", trusted="false")
