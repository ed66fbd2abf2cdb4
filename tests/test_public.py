"""The public names, the direction of imports, and what is relied on in torch's private parts."""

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


def test_the_export_list():
    results = ["BenchmarkResult", "Finding", "Report", "Stats"]
    errors = ["CorruptFileError", "PicklabilityError", "SafeLoaderWarning", "WorkerCudaError"]
    functions = ["benchmark", "check_picklable", "get_context", "install", "load", "save"]
    assert sorted(safeloader.__all__) == sorted(
        ["DataLoader", "Installation", "SharedCache", "SharedList", *results, *errors, *functions]
    )
    assert all(inspect.getdoc(getattr(safeloader, name)) for name in safeloader.__all__)
    for name in results:
        cls = getattr(safeloader, name)
        assert dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen


def test_private_names_of_torch_stay_in_one_package():
    private = re.compile(r'(?<!")\btorch(\.\w+)*\._(?!_)\w+')
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_compat"]
    assert [path for path in outside if private.search(path.read_text(encoding="utf-8"))] == []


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


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Loader'"):
        safeloader.Loader  # noqa: B018
