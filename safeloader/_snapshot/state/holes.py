"""Decides what a worker has in the place of each value that is not sent.

    worker code makes it on first use            the name as it was before that use
    it is large, and no worker code names it     the worker's own, once that is found to be equal
    it cannot be pickled                         the worker's own, updated by what can be pickled
    a later line has put another object there    an error that names the line

A worker's own object is what its import left at the same place. Where it has none, using the value
is an error too.
"""

from __future__ import annotations

import collections
import math
import re
import types
from typing import Any

from safeloader._inspection.graph import ATOMS, Node, Step
from safeloader._inspection.ownership import is_user_class, is_users
from safeloader._inspection.parts import ENTRIES, attributes_of, base_of
from safeloader._interrupts import raise_if_from_handler
from safeloader._snapshot.handles.descriptors import with_wrapped
from safeloader._snapshot.pickling.fingerprints import shows_its_state
from safeloader._snapshot.pickling.payload import Payload
from safeloader._snapshot.program import adapters, first_use, lines
from safeloader._snapshot.program.first_use import UNSET, FirstUse
from safeloader._snapshot.program.reach import Reach
from safeloader._snapshot.state.capture import Capture, Gap
from safeloader._snapshot.state.choosing import Choice
from safeloader._snapshot.state.records import MODERATE, Shadows, TooLarge
from safeloader._snapshot.state.table import DELETE, At, Hole, Reset, Use, at_of, spell

_NOT_READ = (
    "it is large or belongs to training, no code that workers were seen to run reads it, and the "
    "worker's own differs. Fix: store it on the dataset, or name it in __getitem__."
)
_UNPICKLABLE = (
    "it cannot be pickled ({}). Fix: make it on first use, in worker_init_fn, or at the top level "
    "of a module that workers import."
)
# These methods of a compiled object pass data on or end its use, and so set nothing up.
_NO_SETUP = re.compile(
    r"(close|shutdown|release|acquire|join|stop|terminate|flush|wait|write|send|log|save|dump)"
    r"(all|lines|rows?|_.*|[A-Z].*)?$"
)


class Holes:
    """Turns the table's gaps into holes.

    With `goes_on`, a worker uses its own object even if that lacks the effect of a call.
    """

    def __init__(
        self, table: Capture, choice: Choice, reach: Reach, payload: Payload, goes_on: bool
    ) -> None:
        self.resets: list[Reset] = []
        self.calls: list[adapters.Registration] = []
        self.imported: list[object] = []  # the objects of which a worker's import makes its own
        self._withheld, self._lacking = payload.withheld, payload.unsent
        self._table, self._choice, self._reach, self._goes_on = table, choice, reach, goes_on
        self._making = FirstUse(reach.functions)

    def decide(self) -> None:
        """Give each gap its node."""
        table = self._table
        while gaps := [x for key, x in table.gaps.items() if table.nodes[key] is x]:
            for gap in gaps:
                table.nodes[id(gap.obj)] = gap.section.nodes[id(gap.obj)] = self._hole(gap)
            table.finish()

    def reset_flags(self) -> None:
        """Give workers each flag as False that records set-up in a library, so that they repeat it.

        If the same lines also compute values, repeating them could give other values. The flag then
        stays, unless the set-up is in compiled code, where nothing else would carry it.
        """
        if not (setups := self._making.hidden_setups()):
            return
        table, read = self._table, self._choice.read
        objects = [table.objects[key] for key in read if key in table.objects]
        objects += [x for key in read if key in table.contents for x in table.contents[key].inner]
        objects += [function.__globals__ for function in self._reach.functions]
        for obj in {id(x): x for x in objects}.values():
            scope = vars(obj) if issubclass(type(obj), types.ModuleType) else obj
            is_scope = type(scope) is dict and id(scope) in table.scopes.values()
            names = scope if is_scope else attributes_of(obj) if is_users(obj) else {}
            for name in setups.keys() & names.keys():
                if names[name] is True:
                    self._reset_flag(scope, name, setups[name])

    def _hole(self, gap: Gap) -> Hole:
        obj, path, key = gap.obj, gap.path, id(gap.obj)
        is_large = type(gap.error) in (TooLarge, RecursionError)
        is_reached, is_read = key in self._choice.reached, key in self._choice.read
        # A line that fills the object itself matters only if nothing else would show its effect.
        is_opaque = is_large or (base_of(type(obj)) is None and not shows_its_state(obj))
        found = _assigning_lines(path, is_reached and not is_large, is_opaque) if path else []
        skipped = None if self._table.modules.main.imported else self._table.modules.main.file
        is_replaced = any(line.is_later or line.filename == skipped for line in found)
        made = max(found[::-1], key=lambda x: (x.is_later, x.assignment.given), default=None)
        where = f"{made}: {spell(path)}" if made else spell(path)
        why = _NOT_READ if is_large else _UNPICKLABLE.format(str(gap.error).rstrip("."))
        hole = Hole(at_of(path), where, why, type(obj).__name__)
        if path is None:
            is_replaced = True
        elif is_reached and not is_large:
            if not any(map(self._gives, found)) and self._remake(path):
                self._lacking += [(obj, False)] * is_read
                for contents in self._table.contents.values():  # a cache may hold it too
                    if (other := contents.paths.get(key)) and at_of(other) != hole.at:
                        self._remake(other)
                return hole
            is_replaced |= self._is_reopened(path)
        if is_read:
            self._lacking.append((obj, is_replaced or not self._is_imported(path)))
        if path is None or is_replaced:
            return hole
        if self._is_imported(path):
            self.imported += with_wrapped(obj) if is_reached and not is_large else [obj]
        if is_large or not is_reached or shows_its_state(obj):
            self._withheld.add(obj)
            return hole._replace(use=Use.OWN_IF_EQUAL)
        hole = hole._replace(use=Use.OWN, prunes=True, companions=_companions(path))
        if base_of(type(obj)) is None:
            return self._for_compiled(obj, path, hole)
        limit = math.inf if is_read else MODERATE
        for shadows in (Shadows.HANDLES_AND_CODE, Shadows.ALL_PRIVATE):
            try:
                parts = self._table.pickle(obj, path, gap.section, limit, shadows)
            except Exception as error:
                raise_if_from_handler(error)
                continue
            return hole._replace(parts=parts, needs={} if self._goes_on else self._needs(obj, path))
        self._withheld.add(obj)
        return hole._replace(use=Use.OWN_IF_EQUAL)

    def _gives(self, line: lines.Line) -> bool:
        """Whether this line of the trainer's supplies the object, which a first use would not."""
        assignment = line.assignment
        is_workers = assignment.fills or self._making.runs(line.filename, assignment.line)
        return bool(line.is_later and assignment.owner and assignment.given and not is_workers)

    def _trainers_calls(self, path: Node) -> list[lines.Call]:
        """The statements such as `CLIENT.connect()` that only the trainer runs."""
        calls = lines.calls_on(_variable_name(path)) if path.step is Step.ATTRIBUTE else []
        return [call for call in calls if not self._making.runs(call.filename, call.lineno)]

    def _is_reopened(self, path: Node) -> bool:
        """Whether the trainer calls a method that assigns this attribute, as `STORE.open(url)`."""
        if not (path.step is Step.ATTRIBUTE and path.parent and _is_users_instance(path.parent)):
            return False
        methods = first_use.methods_that_assign(type(path.parent.obj), path.key)
        return any(call.name in methods for call in self._trainers_calls(path.parent))

    def _is_imported(self, path: Node | None) -> bool:
        """Whether a worker's imports make the module or the definition that a path starts from."""
        root, modules = path and path.chain()[0].obj, self._table.modules
        if type(root) is dict:
            return modules.of_namespace(root).imported
        return type(root) is types.CellType or modules.finds(root, wrapped=True) is not None

    def _for_compiled(self, obj: Any, path: Node, hole: Hole) -> Hole:
        """Repeat each setter that the trainer calls on a compiled object, or else refuse it."""
        for call in self._trainers_calls(path):
            is_direct = call.receiver == _variable_name(path)
            if is_direct and (repeat := adapters.by_getter(obj, call.name)):
                self.calls.append(repeat)
            elif not (self._goes_on or _NO_SETUP.match(call.name)):
                return hole._replace(use=Use.ERROR, why=call.lost())
        for line in lines.attributes_set_on(_variable_name(path)):
            value = getattr(obj, line.assignment.name, obj)
            if type(value) in ATOMS:
                self.calls.append(adapters.by_attribute(obj, line.assignment.name, value))
        return hole

    def _needs(self, obj: Any, path: Node) -> dict[str, str]:
        """The attributes of a library's object that only a line of the trainer's would set."""
        needs = {
            line.assignment.name: f"{line} sets an attribute that cannot be pickled. "
            "Fix: repeat that line in worker_init_fn."
            for line in lines.attributes_set_on(_variable_name(path))
        }
        cls: Any = type(obj)
        for call in self._trainers_calls(path):
            needs |= dict.fromkeys(first_use.set_up_by(cls, call.name), call.lost())
        return needs

    # ---- What is made on first use ----

    def _remake(self, path: Node) -> bool:
        """Have workers make this object for themselves, if their code does so on first use.

        For `if self.db is None: self.db = connect()`, workers get `db` as None. An entry of a cache
        is left out of that cache. Return whether either could be arranged.
        """
        for node in path.upwards():
            if node.parent is None:
                break
            holder, name = node.parent.obj, _variable_name(node)
            if node.step is Step.ATTRIBUTE:
                members = holder if type(holder) is dict else attributes_of(holder)
                if reset := self._making.before_first_use(name, members, type(holder)):
                    reset = {node.key: reset[name]} if type(holder) is types.CellType else reset
                    for each, value in reset.items():
                        self._reset(holder, Step.ATTRIBUTE, each, value)
                    return True
                if _is_users_instance(node.parent) and first_use.may_have_settings(holder):
                    return False  # making all of it again would lose them
            elif node.step is Step.ITEM and type(holder) in (dict, collections.OrderedDict, list):
                is_entry = node.parent.key == ENTRIES and node.parent.parent
                if is_entry or name.endswith("defaults__") or self._making.is_filled(name):
                    self._reset(holder, Step.ITEM, node.key, UNSET, at_of(node))
                    if is_entry and node.parent.parent:
                        self._reset(node.parent.parent.obj, Step.ATTRIBUTE, ENTRIES, holder)
                    return True
        return False

    def _reset(
        self, holder: Any, step: Step, key: Any, value: object, at: At | None = None
    ) -> None:
        if id(holder) in self._table.nodes or id(holder) in self._table.inside:
            entry = DELETE if value is UNSET else self._table.entry(value)
            self._table.entry(holder)
            self.resets.append(Reset(id(holder), step, key, entry, at))

    def _reset_flag(self, holder: Any, name: str, setup: first_use.Setup) -> None:
        remade = {reset.name for reset in self.resets}
        if setup.assigned <= {name, *remade}:
            self._reset(holder, Step.ATTRIBUTE, name, False)
        elif setup.is_compiled and not self._goes_on:
            why = (
                "it stands both for set-up in compiled code, which a worker must repeat, and for "
                f"{', '.join(sorted(setup.assigned - {name}))}, which a worker must not compute "
                "again. Fix: give the set-up a flag of its own."
            )
            flag = types.SimpleNamespace()
            self._table.put(flag, Hole(None, name, why, "bool"), self._table.sections[""])
            self._reset(holder, Step.ATTRIBUTE, name, flag)


def _is_users_instance(node: Node) -> bool:
    return is_user_class(type(node.obj)) and not issubclass(type(node.obj), type)


def _variable_name(path: Node) -> str:
    """The name of the nearest attribute or variable: "locks" for `app.SESSION.locks['first']`."""
    for node in path.upwards():
        if node.parent is None or (node.step is Step.ATTRIBUTE and node.key != "cell_contents"):
            return str(node.key).rpartition(".")[2]
    return ""


def _assigning_lines(path: Node, everywhere: bool, with_fills: bool) -> list[lines.Line]:
    """Find the user's lines that may have assigned this object, or an object that holds it."""
    found, is_item = [], with_fills
    for node in path.upwards():
        if type(node.key) is str and node.parent and node.key != "cell_contents":
            scope: Any = node.parent.obj
            is_global = node.step is Step.ATTRIBUTE and type(scope) is dict
            home = scope.get("__file__") if is_global else None
            every = lines.that_assign(node.key, home, everywhere)
            found += [each for each in every if is_item or not each.assignment.fills]
        is_item = node.step is not Step.ATTRIBUTE
    return found


def _companions(path: Node) -> dict[str, Any]:
    """Return the plain attributes that are assigned together with the attribute at this path.

    For example, a method `open(name)` may assign both `self.name` and `self.file`. A worker may
    then use its own `file` only if its own `name` equals the trainer's.
    """
    if not (path.step is Step.ATTRIBUTE and path.parent and _is_users_instance(path.parent)):
        return {}
    methods = first_use.later_methods(type(path.parent.obj))
    assigned = [first_use.assigned_in(method.__code__) for method in methods]
    together = {name for names in assigned if path.key in names for name in names}
    attributes = attributes_of(path.parent.obj)
    return {name: x for name, x in attributes.items() if name in together and type(x) in ATOMS}
