"""What the trainer sets up in well-known libraries is the same in a worker as in a forked one."""

import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import gin
import hydra
import pytest
import torch
from app.forked import forks, ours, run_scenarios, scenario
from loguru import logger
from omegaconf import OmegaConf

import safeloader


@gin.configurable
def amplify(x, gain=1, shape=abs):
    return shape(x * gain)


@gin.configurable
def shift(x, by=0):
    return x + by


@scenario
def gin_bindings():
    gin.constant("GAIN", 10)
    gin.parse_config(["amplify.gain = %GAIN", "amplify.shape = @shift", "quiet/shift.by = -3"])
    yield lambda: amplify(2)
    with gin.config_scope("quiet"):
        yield lambda: amplify(2)
    gin.clear_config()
    yield lambda: amplify(-2)


@scenario
def omegaconf_resolvers():
    OmegaConf.register_new_resolver("times", lambda a, b: a * b)
    config = OmegaConf.create({"gain": "${times:2,5}"})
    yield lambda: config.gain
    OmegaConf.clear_resolver("times")
    yield lambda: OmegaConf.has_resolver("times")


@scenario
def a_resolver_that_worker_init_fn_registers_again():
    def register(_=None):
        OmegaConf.register_new_resolver("twice", lambda a: 2 * a)

    register()
    config = OmegaConf.create({"gain": "${twice:2}"})
    for _ in range(2):
        assert ours(lambda: config.gain, worker_init_fn=register) == ["4", "4"]


@scenario
def hydra_paths_and_resolvers():
    results = []

    @hydra.main(version_base=None, config_path=None)
    def main(config):
        for read in (lambda: hydra.utils.to_absolute_path("0.wav"), lambda: config.out):
            results.append((ours(read), forks(read)))

    with tempfile.TemporaryDirectory() as folder:
        options = ["hydra.job.chdir=True", f"hydra.run.dir={folder}", "+out=${hydra:run.dir}"]
        with mock.patch.object(sys, "argv", [sys.argv[0], *options]):
            main()
    assert results == [([repr(path)] * 2,) * 2 for path in (os.path.abspath("0.wav"), folder)]


@scenario
def loguru_sinks():
    bound = logger.bind(split="train")

    def read():
        logger.debug("hidden")
        bound.log("NOTICE", "clip {} is {{short}}", 1)

    with tempfile.TemporaryDirectory() as folder:
        logger.remove()
        logger.level("NOTICE", no=27)
        log = Path(folder, "run.log")
        logger.add(log, level="INFO", format="{level} {function} {extra[split]} {message}")
        ours(read)
        logger.remove()
        assert log.read_text().splitlines() == ["NOTICE read train clip 1 is {short}"] * 2


@scenario
def rdkit_properties():
    Chem = pytest.importorskip("rdkit.Chem")
    molecule = Chem.MolFromSmiles("CC")
    molecule.SetProp("_Name", "ethane")
    molecule.SetDoubleProp("solubility", 0.5)
    molecule.GetAtomWithIdx(0).SetIntProp("site", 1)
    conformer = Chem.Conformer(2)
    conformer.SetAtomPosition(1, (0.1, 0.2, 0.3))
    molecule.AddConformer(conformer)
    editable = Chem.RWMol(molecule)
    yield lambda: (molecule.GetProp("_Name"), molecule.GetPropsAsDict(), type(editable))
    yield lambda: (editable.GetAtomWithIdx(0).GetIntProp("site"), editable.GetNumAtoms())
    yield lambda: molecule.GetConformer().GetPositions().tolist()


@scenario
def a_compiled_setter_that_has_a_getter():
    pytest.importorskip("pyarrow")
    import pyarrow

    pyarrow.set_io_thread_count(3)
    yield lambda: pyarrow.io_thread_count()


class Rows:
    def __init__(self, pyarrow, pq, path):
        self.file = pq.ParquetFile(path)
        self.pool = pyarrow.default_memory_pool()


@scenario
def a_compiled_object_is_placed_on_the_users_line():
    pyarrow, pq = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pyarrow.table({"v": [1]}), path := f"{folder}/a.parquet")
        report = safeloader.check_picklable(Rows(pyarrow, pq, path), raise_exception=False)
    lines = ["self.file = pq.ParquetFile(path)", "self.pool = pyarrow.default_memory_pool()"]
    assert [finding.source for finding in report.findings] == lines


@scenario
def torchvision_return_type():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    image = tv_tensors.Image(torch.ones(1, 2, 2))
    with tv_tensors.set_return_type("TVTensor"):
        yield lambda: type(image + 1)
    yield lambda: type(image + 1)


@scenario
def monai_track_meta():
    monai = pytest.importorskip("monai")
    transform = monai.transforms.EnsureType()
    for track in (False, True):
        monai.data.set_track_meta(track)
        yield lambda: type(transform(torch.ones(1)))


@scenario
def mmengine_message_hub():
    MessageHub = pytest.importorskip("mmengine.logging").MessageHub
    hub = MessageHub.get_instance("run")
    hub.update_scalar("train/loss", 0.5)
    for epoch in (1, 2):
        hub.update_info("epoch", epoch)
        yield lambda: MessageHub.get_current_instance().get_info("epoch")


if __name__ == "__main__":
    warnings.simplefilter("error", safeloader.SafeLoaderWarning)
    run_scenarios()
