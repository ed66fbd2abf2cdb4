"""Checks that everyday objects look the same in safeloader's workers as in torch's forked ones.

Each specimen in specimens.txt is put in each of the `PLACES`. That pair becomes a small program,
which observes the specimen in a worker for two epochs and edits it between them. Every pair that
is not the same as under fork is printed, and the exit status is 1 if any has one of the `FAULTS`.
It needs a system with fork.

    python tests/ecosystem/zoo/run.py                    # everything
    python tests/ecosystem/zoo/run.py 'xarray|^deque'    # some specimens
    python tests/ecosystem/zoo/run.py 'spaCy .guard'     # one specimen in one place
    python tests/ecosystem/zoo/run.py --fork-only jieba  # show what a new specimen observes
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

PLACES = (
    "dataset",  # an attribute of the dataset
    "class",  # an attribute of the dataset's class
    "guard",  # a global of the script, assigned under the main guard
    "untouched",  # a module's global that is never edited
    "edited",  # a module's global that is edited before both epochs
    "unread",  # a module's global that no worker reads
    "records",  # a module's global that is also in every row of a long list
)
HARMLESS = "same", "skipped", "refused", "warned"
FAULTS = "crashed or hung", "silently different", "invalid", "worse than spawn"

LIBRARIES = """
    attrs boto3 cv2 datasets easydict jieba jinja2 ml_collections networkx numba omegaconf pyarrow
    pydantic requests scipy shapely sklearn spacy sympy tensordict timm tokenizers torch
    torch_geometric torchvision tqdm transformers xarray
"""
# The module that each name stands for in a specimen's code.
MODULES = {name: name for name in [*sys.stdlib_module_names, *LIBRARIES.split()]} | {
    "A": "albumentations",
    "Chem": "rdkit.Chem",
    "ElementTree": "xml.etree.ElementTree",
    "Image": "PIL.Image",
    "ImageFont": "PIL.ImageFont",
    "nn": "torch.nn",
    "np": "numpy",
    "pd": "pandas",
    "T": "torchvision.transforms",
    "v2": "torchvision.transforms.v2",
    "yacs": "yacs.config",
}
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1", "OMP_NUM_THREADS": "1"}
SECONDS_FOR_A_PAIR = 120

PROGRAM = """\
{definitions}{top}
class Data(torch.utils.data.Dataset):
    {body}
    def __init__(self):
        {init}
    def __len__(self):
        return 2
    def __getitem__(self, i):
        return {sample}
    def look(self, i):
        return repr([{look}])
    def edit(self):
        global specimen; {edit}
"""
PROGRAM_FOR_GUARD = """\
{definitions}def make():
    {make}; return specimen
def look(specimen, i):
    return repr([{look}])
def edit(specimen):
    {edit}; return specimen
"""


class Specimen(NamedTuple):
    definitions: str
    title: str
    make: str
    edit: str
    look: str


class Outcome(NamedTuple):
    """What one loader made of one pair."""

    seen: list  # the samples of each epoch that ended, and last the trainer's own observation
    error: str = ""
    warning: str = ""


class Judgement(NamedTuple):
    verdict: str
    matched: int  # how many entries of `Outcome.seen` were fork's
    detail: str


def read_specimens():
    table = Path(__file__).with_name("specimens.txt").read_text(encoding="utf-8")
    table = re.sub(r"^(#.*)?\n", "", table, flags=re.M)
    rows = re.findall(r"((?:.*\n)*?)(.+) \| (.+) \| ?(.*?) ?\| (.+)\n", table)
    return [Specimen(*row) for row in rows]


def program(specimen, place):
    """Return the source of the module in which a user would keep the specimen in this place."""
    owner = {"dataset": "self.", "class": "Data."}.get(place, "")
    make = re.sub(r"\bx\b", "self.specimen" if place == "dataset" else "specimen", specimen.make)
    edit = re.sub(r"\bx\b", f"{owner}specimen", specimen.edit)
    look = re.sub(r"\bx\b", f"{owner}specimen", specimen.look)
    if place == "records":
        make += "\nrecords = [(f'{n}.jpg', specimen) for n in range(5000)]"
        look = f"records[i][1] is specimen, {look.replace('specimen', 'records[i][1]')}, {look}"
    gaps = {
        "definitions": specimen.definitions,
        "top": "",
        "body": "",
        "init": "pass",
        "sample": "i" if place == "unread" else "self.look(i)",
        "look": look,
        "edit": edit if edit and place != "untouched" else "pass",
    }
    gaps[{"dataset": "init", "class": "body", "guard": "make"}.get(place, "top")] = make
    source = (PROGRAM_FOR_GUARD if place == "guard" else PROGRAM).format(**gaps)
    used = MODULES.keys() & re.findall(r"(?<![\w.])(\w+)\.\w", source)
    return "".join(f"import {MODULES[name]} as {name}\n" for name in sorted(used)) + source


def write_programs(folder, pattern):
    """Write a module for each pair whose label matches, and return the labels by module name."""
    labels = {}
    for number, specimen in enumerate(read_specimens()):
        for place in PLACES:
            name, label = f"pair_{number}_{place}", f"{specimen.title} [{place}]"
            if (specimen.edit or place != "edited") and re.search(pattern, label):
                labels[name] = label
                Path(folder, f"{name}.py").write_text(program(specimen, place), encoding="utf-8")
    return labels


class Guarded:
    """A dataset that reads a global of this script, which is assigned under the main guard."""

    def __init__(self, module):
        global main_specimen
        main_specimen, self.observe, self.change = module.make(), module.look, module.edit

    def __len__(self):
        return 2

    def look(self, i):
        return self.observe(main_specimen, i)

    def edit(self):
        global main_specimen
        main_specimen = self.change(main_specimen)

    __getitem__ = look


def observe(loader, name):
    """Yield a program's samples in each epoch, and last what the trainer's object looks like."""
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    module = importlib.import_module(name)
    dataset = Guarded(module) if name.endswith("guard") else module.Data()
    home = importlib.import_module(loader) if loader == "safeloader" else torch.utils.data
    options = {} if loader == "safeloader" else {"multiprocessing_context": loader}
    batches = home.DataLoader(dataset, batch_size=None, num_workers=1, **options)
    for epoch in range(2):
        if epoch or name.endswith("edited"):
            dataset.edit()
        try:
            yield list(batches)
        except Exception as error:
            if loader == "safeloader" and not isinstance(error, home.PicklabilityError):
                batches.close()  # the next program gets a new worker
            raise
    yield [dataset.look(0)]


def serve(loader, folder, *names):
    """Run programs one after another in this interpreter, and write down each one's `Outcome`."""
    sys.path.insert(0, folder)
    sources = "\n".join(Path(folder, f"{name}.py").read_text(encoding="utf-8") for name in names)
    multiprocessing.set_forkserver_preload(["torch", *re.findall(r"^import (\S+)", sources, re.M)])
    for name in names:
        signal.alarm(SECONDS_FOR_A_PAIR)  # a hang ends this interpreter
        seen, error = [], ""
        with warnings.catch_warnings(record=True) as caught:
            try:
                seen.extend(observe(loader, name))
            except Exception as problem:
                error = re.sub(r"\n( .*)?", " ", f"{type(problem).__name__}: {problem}")
        messages = [str(warning.message) for warning in caught]
        warning = "".join(message for message in messages if "cannot be sent" in message)
        Path(folder, f"{name}.{loader}").write_text(json.dumps(Outcome(seen, error, warning)))
        sys.modules.pop(name, None)
        globals().pop("main_specimen", None)


def outcomes(loader, folder, names):
    """Run programs in one new interpreter. If it dies, blame one program and go on in another."""
    files = {name: Path(folder, f"{name}.{loader}") for name in names}
    while left := [name for name, file in files.items() if not file.exists()]:
        command = [sys.executable, __file__, "--serve", loader, folder, *left]
        with Path(folder, "log").open("w") as log:
            status = subprocess.call(command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log)
        if file := next((file for file in files.values() if not file.exists()), None):
            file.write_text(json.dumps(Outcome([], f"the interpreter ended with status {status}")))
    return {name: Outcome(*json.loads(file.read_text())) for name, file in files.items()}


def judge(name, expected, outcome):
    """Compare safeloader's outcome with what fork saw."""
    for matched, (forks, ours) in enumerate(zip(expected, outcome.seen, strict=False)):
        if forks != ours:
            right, wrong = next((a, b) for a, b in zip(forks, ours, strict=True) if a != b)
            verdict = "warned" if "specimen" in outcome.warning else "silently different"
            return Judgement(verdict, matched, outcome.warning or f"{wrong} in place of {right}")
    if not outcome.error:
        return Judgement("same", len(outcome.seen), "")
    # A refusal must name the object, and an object that no worker reads is no reason for one.
    is_clear = re.match(r"PicklabilityError.*\.((main_)?specimen|records)\b", outcome.error)
    verdict = "refused" if is_clear and not name.endswith("unread") else "crashed or hung"
    return Judgement(verdict, len(outcome.seen), outcome.error)


def compare(folder, labels, fork_only):
    """Yield a pair's name, its verdicts and their reason, for every pair."""
    expected = {}
    for name, outcome in outcomes("fork", folder, labels).items():
        if not outcome.error:
            expected[name] = outcome.seen
        elif re.match(r"(ModuleNotFoundError|OSError): (?!Caught)", outcome.error):
            yield name, ["skipped"], outcome.error  # a library or a cached model is missing
        else:
            yield name, ["invalid"], f"it fails under fork: {outcome.error}"
    if fork_only:
        yield from ((name, ["observed"], str(seen)) for name, seen in expected.items())
        return

    different = {}
    for name, outcome in outcomes("safeloader", folder, expected).items():
        judgement = judge(name, expected[name], outcome)
        if judgement.verdict == "same":
            yield name, ["same"], ""
        else:
            different[name] = judgement

    # A fork server gives a worker just what spawn does, but has the libraries imported already.
    for name, spawned in outcomes("forkserver", folder, different).items():
        verdict, matched, detail = different[name]
        is_worse = spawned.seen[: matched + 1] == expected[name][: matched + 1]
        yield name, [verdict, "worse than spawn"] if is_worse else [verdict], detail


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression to find in 'title [place]'"
    )
    parser.add_argument("--fork-only", action="store_true", help="print what fork's workers see")
    arguments = parser.parse_args()

    counts = Counter(dict.fromkeys(HARMLESS + FAULTS, 0))
    with tempfile.TemporaryDirectory() as folder:
        labels = write_programs(folder, arguments.pattern)
        if not labels:
            parser.error(f"no 'title [place]' matches {arguments.pattern!r}")
        for name, verdicts, detail in compare(folder, labels, arguments.fork_only):
            counts.update(verdicts)
            if verdicts != ["same"]:
                print(f"{labels[name]}: {', '.join(verdicts)}:", *detail[:300].split(), flush=True)
    print(f"{len(labels)} pairs:", ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
    return int(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main())
