"""The public names, the direction of imports, and what is relied on in torch's private parts."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
from programs import run_script
from torch.utils import data

import safeloader
from safeloader._compat import loading

PACKAGE = Path(safeloader.__file__).parent
TORCHS = {name for name in data.__all__ if not name.startswith("_")} - {"DataLoader"}


def test_the_export_list():
    results = ["BenchmarkResult", "Finding", "Report", "Stats"]
    errors = ["CorruptFileError", "PicklabilityError", "SafeLoaderWarning", "WorkerCudaError"]
    functions = ["benchmark", "check_picklable", "get_context", "install", "load", "save"]
    own = {*safeloader.__all__} - TORCHS
    assert sorted(own) == sorted(
        ["DataLoader", "Installation", "SharedCache", "SharedList", *results, *errors, *functions]
    )
    assert all(inspect.getdoc(getattr(safeloader, name)) for name in own)
    for name in results:
        cls = getattr(safeloader, name)
        assert dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen


def test_every_other_public_name_of_torchs_module_is_torchs_own():
    imported = {}
    exec("from safeloader import *", imported)
    assert all(imported[name] is getattr(data, name) for name in TORCHS)
    assert data.Subset.__module__ == "torch.utils.data.dataset" and "Subset" in dir(safeloader)


def private_names_of_torch(source):
    """Find torch's private names that the source imports, or reaches from what it imports."""
    nodes, imported, reached = list(ast.walk(ast.parse(source))), {}, []

    def path_of(node):
        match node:
            case ast.Name(name):
                return imported.get(name, "")
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "setattr"), [owner, ast.Constant(str(name)), *_]
            ):
                return f"{path_of(owner)}.{name}"
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(str(name))]):
                return name
        return ""

    for node in nodes:
        match node:
            case ast.Import(names):
                reached += [x.name for x in names]
                imported |= {x.asname: x.name for x in names} | {"torch": "torch"}
            case ast.ImportFrom(module, names):
                reached += [f"{module}.{x.name}" for x in names]
                imported |= {x.asname or x.name: f"{module}.{x.name}" for x in names}
            case ast.Assign([ast.Name(name)], value) if path_of(value).startswith("torch"):
                imported[name] = path_of(value)
    reached += map(path_of, nodes)
    return {path for path in reached if re.match(r"torch(\.\w+)*\._(?!_)", path)}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "import torch; torch._C",
        "from torch import _C",
        "from torch.utils.data._utils import worker",
        "from torch.utils import data; data.dataloader._utils",
        "from torch.utils.data import DataLoader as Loader; Loader._get_iterator",
        "import torch.nn as nn; getattr(nn, '_reduction')",
        "module = importlib.import_module('torch.nn'); module._reduction",
    ],
)
def test_every_way_to_a_private_name_is_seen(source):
    assert private_names_of_torch(source)


def test_private_names_of_torch_stay_in_one_package():
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_compat"]
    found = {
        f"{path.name}: {name.removeprefix('torch.utils.data.dataloader.')}"
        for path in outside
        for name in private_names_of_torch(path.read_text(encoding="utf-8"))
    }
    # That file may run while torch is half imported, and `_compat` needs all of torch.
    iterators = "_BaseDataLoaderIter", "_MultiProcessingDataLoaderIter"
    assert found - {f"interception.py: {name}" for name in iterators} == set()


@pytest.mark.slow
def test_a_worker_imports_only_what_it_runs(tmp_path):
    source = """
        import sys
        from safeloader import DataLoader

        def modules(_):
            import torch
            return [*sys.modules], torch.get_num_threads()

        ((names, threads),) = DataLoader([0], num_workers=1, collate_fn=modules)
        unused = ("safeloader._engine", "safeloader._check", "safeloader._cli", "torch._dynamo")
        assert threads == 1 and not [name for name in names if name.startswith(unused)], names
        print("OK")
    """
    run_script(tmp_path, source)


def test_the_base_iterator_has_what_ours_reads():
    iterator = loading.BaseIterator(data.DataLoader([1]))
    names = """base_seed shared_seed sampler_iter dataset collate_fn timeout pin_memory num_workers
        persistent_workers world_size rank num_yielded IterableDataset_len_called"""
    assert {f"_{name}" for name in names.split()} <= vars(iterator).keys()


def test_worker_info_can_be_set_and_cleared():
    loading.set_worker_info(id=1, num_workers=2, seed=3, dataset=[4])
    info = data.get_worker_info()
    loading.set_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, [4])
    assert data.get_worker_info() is None


def test_default_collate_reads_the_map(monkeypatch):
    assert loading.collate_fn_map[torch.Tensor] is loading.collate_tensors
    monkeypatch.setitem(loading.collate_fn_map, int, lambda batch, collate_fn_map: "ours")
    assert data.default_collate([(1,)]) == ["ours"] and int in loading.added_collate_functions()


def test_the_version_is_there_without_torch(tmp_path):
    source = """
        import re, sys, safeloader

        assert re.fullmatch(r"[0-9]+[.][0-9]+[.][0-9]+", safeloader.__version__)
        assert not hasattr(safeloader, "Loader") and "torch" not in sys.modules
        print("OK")
    """
    run_script(tmp_path, source)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Loader'"):
        safeloader.Loader  # noqa: B018
