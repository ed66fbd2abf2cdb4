"""Reads the main script to tell whether workers can safely import it.

Importing the script runs its top level again in each worker. `guarded_lines` finds the lines that
an import skips, under `if __name__ == "__main__":`. `find_hazard` searches the other lines for a
*hazard*: a call that plainly must not run again, such as `wandb.init`. Calls that change files
or run commands are no hazards, since `file_guard.py` makes them harmless.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

# What a hazard does, in the words of the warning, and a pattern for the names of such calls.
_CALLS = {
    "starts processes": r"(torch\.)?multiprocessing\.(Pool|Manager)|os\.(spawn|exec)\w+",
    "waits for input": r"input|getpass\.getpass",
    "starts a tracker": (
        r"(wandb|trackio|swanlab|neptune)\.init(_run)?|mlflow\.start_run|clearml\.Task\.init"
        r"|comet_ml\.(Experiment|start)|aim\.Run|.*\bSummaryWriter"
    ),
    "starts a process group": (
        r".*\b(init_process_group|init_device_mesh)|deepspeed\.init\w+|ray\.init"
        r"|accelerate\.(Accelerator|PartialState)|horovod\.torch\.init"
    ),
    "uses CUDA": (
        r".*\.cuda|torch\.cuda\.(init|set_device|current_\w+|get_device_\w+|synchronize|Stream"
        r"|Event|mem_get_info|set_per_process_memory_fraction|\w+Tensor)"
    ),
}


class Hazard(NamedTuple):
    """A call that must not run again in workers. `action` is a phrase such as "uses CUDA"."""

    line: int
    action: str


def guarded_lines(tree: ast.Module) -> set[int]:
    """The lines that run only when the file is the main script."""
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and (block := _main_only(node)):
            decorators = getattr(block[0], "decorator_list", [])
            first = min(part.lineno for part in [block[0], *decorators])
            lines.update(range(first, (block[-1].end_lineno or first) + 1))
    return lines


def _main_only(node: ast.If) -> list[ast.stmt]:
    """Return the branch of this `if` that runs only in the main script, or else an empty list."""
    tests = [node.test]
    if isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And):
        tests = node.test.values
    for test in tests:
        if isinstance(test, ast.Compare) and len(test.ops) == 1:
            words = {getattr(part, "id", None) for part in ast.walk(test)}
            words |= {part.value for part in ast.walk(test) if isinstance(part, ast.Constant)}
            if {"__name__", "__main__"} <= words and "__mp_main__" not in words:
                if isinstance(test.ops[0], (ast.Eq, ast.In)):
                    return node.body
                return node.orelse if len(tests) == 1 else []
    return []


def find_hazard(tree: ast.Module, namespace: Mapping[str, object]) -> Hazard | None:
    """Find a hazard that importing the script would run, or return None.

    Calls of the script's own functions and constructors are followed. The search goes by names, so
    it can miss a hazard. `namespace` holds the script's globals, for a call such as
    `model.to(device)`.
    """
    aliases = dict(_aliases(tree))
    definitions = {node.name: node.body for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
            definitions[node.name] = [s for m in methods if m.name == "__init__" for s in m.body]
    calls = list(_calls(tree.body))
    for call in calls:  # grows as the script's own functions are found to be called
        root, dot, rest = ast.unparse(call.func).partition(".")
        if not dot and root in definitions:
            calls += _calls(definitions.pop(root))
        elif action := _action(aliases.get(root, root) + dot + rest, call, namespace):
            return Hazard(call.lineno, action)
    return None


def _aliases(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Yield imported names with what they stand for, such as `("np", "numpy")`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((name.asname, name.name) for name in node.names if name.asname)
        elif isinstance(node, ast.ImportFrom):
            yield from ((n.asname or n.name, f"{node.module}.{n.name}") for n in node.names)


def _calls(nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
    """Yield the calls in `nodes` that a worker's import would run, without entering functions."""
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            continue
        if isinstance(node, ast.Call):
            yield node
        skipped = _main_only(node) if isinstance(node, ast.If) else []
        yield from _calls(child for child in ast.iter_child_nodes(node) if child not in skipped)


def _action(name: str, call: ast.Call, namespace: Mapping[str, object]) -> str | None:
    """Say what makes this call a hazard, or return None. `name` is the callee's dotted name."""
    for action, pattern in _CALLS.items():
        if re.fullmatch(pattern, name):
            return action
    devices = [k.value for k in call.keywords if k.arg in ("device", "map_location")]
    if name.endswith((".to", "set_default_device")):
        devices += call.args[:1]
    elif not name.startswith("torch."):
        devices = []
    return "uses CUDA" if any(_text(d, namespace).startswith("cuda") for d in devices) else None


def _text(node: ast.expr, namespace: Mapping[str, object]) -> str:
    """Return the string or device that an expression plainly stands for, as text, or else "".

    For an f-string, only the first part is given, so `f"cuda:{rank}"` gives "cuda:".
    """
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("device") and node.args:
        return _text(node.args[0], namespace)
    if isinstance(node, ast.JoinedStr) and node.values:
        return _text(node.values[0], namespace)
    value = namespace.get(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
    return str(value) if type(value).__name__ in ("str", "device") else ""
