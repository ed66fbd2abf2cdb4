"""A drop-in DataLoader that always spawns, names what cannot be pickled, and outruns fork.

Names are imported on first use: a worker must set its environment before torch is imported.
"""

import importlib
from typing import TYPE_CHECKING

from safeloader._errors import (
    CorruptFileError,
    PicklabilityError,
    SafeLoaderWarning,
    WorkerCudaError,
)
from safeloader._old_names import add_old_modules
from safeloader._version import __version__ as __version__

__all__ = [
    "BenchmarkResult",
    "CorruptFileError",
    "DataLoader",
    "Finding",
    "Installation",
    "PicklabilityError",
    "Report",
    "SafeLoaderWarning",
    "SharedCache",
    "SharedList",
    "Stats",
    "WorkerCudaError",
    "benchmark",
    "check_picklable",
    "get_context",
    "install",
    "load",
    "save",
]
# The other public names of `torch.utils.data` are torch's own objects, so that changing the module
# in an import statement is enough. Type checkers need both lists written out.
__all__ += [
    "BatchSampler", "ChainDataset", "ConcatDataset", "DFIterDataPipe", "DataChunk", "Dataset",
    "DistributedSampler", "IterDataPipe", "IterableDataset", "MapDataPipe", "RandomSampler",
    "Sampler", "SequentialSampler", "StackDataset", "Subset", "SubsetRandomSampler",
    "TensorDataset", "WeightedRandomSampler", "argument_validation", "default_collate",
    "default_convert", "functional_datapipe", "get_worker_info", "guaranteed_datapipes_determinism",
    "non_deterministic", "random_split", "runtime_validation", "runtime_validation_disabled",
]  # fmt: skip

if TYPE_CHECKING:
    from torch.utils.data import (  # noqa: I001
        BatchSampler, ChainDataset, ConcatDataset, DFIterDataPipe, DataChunk, Dataset,
        DistributedSampler, IterDataPipe, IterableDataset, MapDataPipe, RandomSampler, Sampler,
        SequentialSampler, StackDataset, Subset, SubsetRandomSampler, TensorDataset,
        WeightedRandomSampler, argument_validation, default_collate, default_convert,
        functional_datapipe, get_worker_info, guaranteed_datapipes_determinism, non_deterministic,
        random_split, runtime_validation, runtime_validation_disabled,
    )  # fmt: skip

    from safeloader._bench.benchmark import benchmark
    from safeloader._bench.results import BenchmarkResult
    from safeloader._check.report import Finding, Report
    from safeloader._checkpoint import load, save
    from safeloader._containers.shared_cache import SharedCache
    from safeloader._containers.shared_list import SharedList
    from safeloader._engine.stats import Stats
    from safeloader._lint import check_picklable
    from safeloader._loader.context import get_context
    from safeloader._loader.dataloader import DataLoader
    from safeloader._loader.install import Installation, install
else:
    _MODULES = {
        "BenchmarkResult": "_bench.results",
        "DataLoader": "_loader.dataloader",
        "Finding": "_check.report",
        "Installation": "_loader.install",
        "Report": "_check.report",
        "SharedCache": "_containers.shared_cache",
        "SharedList": "_containers.shared_list",
        "Stats": "_engine.stats",
        "benchmark": "_bench.benchmark",
        "check_picklable": "_lint",
        "get_context": "_loader.context",
        "install": "_loader.install",
        "load": "_checkpoint",
        "save": "_checkpoint",
        # These are parts of public objects. Users' pickles name them here, so they must stay.
        "AutoWorkers": "_engine.options",
        "CarriedOptions": "_loader.frameworks",
        "Profile": "_bench.profiling",
        "LineTime": "_bench.profiling",
        "TransformTime": "_bench.profiling",
        "Row": "_bench.results",
        "context_for": "_loader.context",
    }

    def __getattr__(name: str) -> object:
        if name in __all__ and name not in _MODULES:
            return getattr(importlib.import_module("torch.utils.data"), name)
        if name not in _MODULES:
            raise AttributeError(f"module 'safeloader' has no attribute {name!r}")
        module = importlib.import_module(f".{_MODULES[name]}", __name__)
        value = globals()[name] = getattr(module, name)
        value.__module__ = __name__  # so that a pickle of it names its public path
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


add_old_modules()
