"""Imports point one way, with those inside functions and those for types alone."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import safeloader

ROOT = Path(safeloader.__file__).parent
# A package may import only those on later lines.
LAYERS = [
    ["__main__"],
    ["__init__"],
    ["_cli"],
    ["_bench"],
    ["_lint"],
    ["_loader"],
    ["_engine"],
    ["_importer"],
    ["_worker"],
    ["_batches"],
    ["_process"],
    ["_check"],
    ["_snapshot"],
    ["_containers"],
    ["_checkpoint"],
    ["_inspection"],
    ["_device"],
    ["_transport"],
    ["_errors"],
    ["_user_code"],
    ["_compat"],
    ["_machine"],
    ["_interrupts", "_old_names", "_version"],
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.rglob("*.py"))
}


def package_of(module):
    return [*module.split("."), "__init__"][1]


def imports_in(source, package):
    """The modules of ours that the source imports, anywhere in it."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
            found.update(name if name in FILES else base for name in names)
    return found & FILES.keys()


IMPORTS = {
    module: imports_in(
        path.read_text(encoding="utf-8"), ".".join(path.relative_to(ROOT.parent).parent.parts)
    )
    for module, path in FILES.items()
}


@pytest.mark.parametrize(
    "source",
    [
        "import safeloader._snapshot.program.script",
        "from . import script",
        "def later():\n    from safeloader._snapshot.program import script",
        "if TYPE_CHECKING:\n    from safeloader._snapshot.program.script import Script",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imports_in(source, "safeloader._snapshot.program") == {
        "safeloader._snapshot.program.script"
    }


@pytest.mark.parametrize("package", sorted(set(map(package_of, FILES))))
def test_a_package_imports_only_those_below_it(package):
    assert package in DEPTH, "give the package its place in LAYERS"
    upward = [
        f"{module} imports {target}"
        for module, targets in IMPORTS.items()
        for target in sorted(targets)
        if package_of(module) == package != package_of(target)
        and DEPTH[package_of(target)] <= DEPTH[package]
    ]
    assert not upward, "\n".join(upward)


def test_no_files_form_a_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()  # its error lists the files


def test_every_layer_exists():
    assert set(DEPTH) == set(map(package_of, FILES))
