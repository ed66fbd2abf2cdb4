"""Tells which names a piece of code uses. Every guess about what workers read starts here.

`names_in` is quick and takes every name in the compiled code. `reads` sorts the names by how they
are used, and needs the source for that. Neither runs anything.
"""

from __future__ import annotations

import ast
from types import CodeType, FunctionType
from typing import NamedTuple

from safeloader._inspection.graph import nested_code, per_class, per_code
from safeloader._inspection.source import definition_of

_BY_NAME = {"getattr", "hasattr", "attrgetter", "methodcaller"}
_ANY_NAME = {"vars", "dir", "eval", "exec", "globals", "getmembers", "attrgetter", "methodcaller"}


@per_code
def names_in(code: CodeType) -> frozenset[str]:
    """The global and attribute names that code uses, including the code nested in it.

    Short strings that look like names count too, since they may be passed to `getattr`. The string
    "a.b" gives "a.b", "a" and "b".
    """
    names = {name for each in nested_code(code) for name in each.co_names}
    for each in nested_code(code):
        for constant in each.co_consts:
            texts = constant if type(constant) is tuple else [constant]
            for text in (x for x in texts if type(x) is str and len(x) < 80):
                names.update(
                    x for x in (text, *text.split(".")) if x.replace(".", "_").isidentifier()
                )
    return frozenset(names)


class Reads(NamedTuple):
    """What a function, with the code nested in it, may look up."""

    globals: tuple[str, ...]  # in the order in which the code first has them
    attributes: frozenset[str]  # the attributes that it may read on any object
    self_attributes: frozenset[str]  # the attributes that it reads on `self`
    dotted: frozenset[str]  # the attributes read from a global or an import, as in `lib.cfg.size`
    imports: tuple[str, ...]  # relative ones keep their leading dots
    any_attribute: bool  # whether it computes the name of an attribute
    takers_of_self: frozenset[str | None]  # what `self` is passed to; None for any other use


@per_code
def reads(code: CodeType) -> Reads:
    """Find the globals, attributes and imports that a function's code may look up.

    If the function's source cannot be found, each name in its code counts as a possible global,
    attribute and import.
    """
    used = tuple(dict.fromkeys(name for each in nested_code(code) for name in each.co_names))
    if (function := definition_of(code)) is None or not (used or "self" in code.co_varnames):
        computes = not {"getattr", "__dict__", *_ANY_NAME}.isdisjoint(used)
        return Reads(used, names_in(code), frozenset(), names_in(code), used, computes, frozenset())
    body = [function.body] if isinstance(function, ast.Lambda) else function.body
    nodes = [node for part in body for node in ast.walk(part)]
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    bare = {x.id for x in nodes if isinstance(x, ast.Name) and x.id not in own}
    attributes, on_self, imports, takers = set(), set(), [], {}
    computes = not (_ANY_NAME - {"attrgetter", "methodcaller"}).isdisjoint(bare)
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self") as name):
                takers[name] = ""
                on_self.update([node.attr] if isinstance(node.ctx, ast.Load) else [])
            case ast.Attribute(ctx=ast.Load()):
                attributes.add(node.attr)
            case ast.AugAssign(target=ast.Attribute(attr=attribute)):
                attributes.add(attribute)
            case ast.Import():
                imports += [alias.name for alias in node.names]
            case ast.ImportFrom():
                module = "." * node.level + (node.module or "")
                attributes.update(alias.name for alias in node.names)
                package = f"{module}." if node.module else module
                imports += [module, *(package + alias.name for alias in node.names)]
            case ast.Call(args=[first, *rest]):
                callee = ast.unparse(node.func).rpartition(".")[2]
                if isinstance(first, ast.Name) and first.id == "self":
                    takers[first] = callee
                key = rest[0] if callee == "getattr" and rest else first
                computes |= callee in _BY_NAME - {"hasattr"} and not isinstance(key, ast.Constant)
    computes |= not {"__dict__", "getmembers"}.isdisjoint(attributes)
    if not _BY_NAME.isdisjoint(used):
        attributes |= names_in(code).difference(used)
    selves = [x for x in nodes if isinstance(x, ast.Name) and x.id == "self"]

    def as_stored(names: set[str]) -> frozenset[str]:
        """Add the mangled form of each private name, such as `_Rows__lock` for `__lock`."""
        private = tuple(x for x in names if x.startswith("__") and not x.endswith("__"))
        return frozenset({*names, *(x for x in used if private and x.endswith(private))})

    # A decorator may have compiled more into the function than its source shows.
    unseen = set(used) - {x.attr for x in nodes if isinstance(x, ast.Attribute)} - own
    return Reads(
        tuple(name for name in used if name in as_stored(bare) or (name in unseen and not imports)),
        as_stored(attributes),
        as_stored(on_self),
        names_in(code) if imports or not _BY_NAME.isdisjoint(used) else _dotted(nodes, bare),
        tuple(imports),
        computes,
        frozenset(takers.get(node) for node in selves) - {""},
    )


def _dotted(nodes: list[ast.AST], roots: set[str]) -> frozenset[str]:
    """The attributes in dotted names that start from a root: "b" and "c" for `root.b.c`."""

    def starts_at_a_root(node: ast.AST) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in roots

    return frozenset(x.attr for x in nodes if isinstance(x, ast.Attribute) and starts_at_a_root(x))


@per_class
def names_used_by(cls: type) -> frozenset[str]:
    """All the names in the methods that a class itself defines."""
    methods = [value for value in vars(cls).values() if type(value) is FunctionType]
    return frozenset(n for m in methods for code in nested_code(m.__code__) for n in code.co_names)


@per_code
def compared_by_identity(code: CodeType) -> list[ast.expr]:
    """The operands of `is` and `is not` in a function."""
    nodes = ast.walk(definition_of(code) or ast.Pass())
    tests = [x for x in nodes if isinstance(x, ast.Compare)]
    tests = [x for x in tests if isinstance(x.ops[0], ast.Is | ast.IsNot)]
    return [operand for test in tests for operand in (test.left, test.comparators[0])]


@per_code
def may_iterate(code: CodeType) -> frozenset[str]:
    """The names whose values a function may iterate over, so that their order may matter.

    That is every name, except those that occur only as in `x in name`, `x in name[key]`,
    `len(name)` and `sorted(name)`.
    """
    if (function := definition_of(code)) is None:
        return names_in(code)
    nodes, unordered = [*ast.walk(function)], set()
    for node in nodes:  # outermost first
        match node:
            case (
                ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[inner])
                | ast.Call(func=ast.Name(id="len" | "sorted"), args=[inner])
            ):
                unordered.add(inner)
            case ast.Subscript(value=inner) if node in unordered:
                unordered.add(inner)
    spelled = {x: x.id if isinstance(x, ast.Name) else getattr(x, "attr", "") for x in nodes}
    only_tested = {spelled.pop(node) for node in unordered}.difference(spelled.values())
    return names_in(code) - only_tested
