"""Seeds random generators, and saves and restores their states.

There are two ways to seed. As in torch, each worker can be seeded once for its epoch, so that a
batch's draws depend on all that this worker has made before. Or, with `seeding="batch"`, every
generator is seeded again before each batch, so that any worker can make any batch.

"The global generators" are those of Python, NumPy and torch.
"""

from __future__ import annotations

import functools
import hashlib
import random
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from safeloader._compat.loading import has_cached_gaussian
from safeloader._inspection.graph import Node, Step, class_attribute
from safeloader._inspection.parts import written_in_python
from safeloader._interrupts import with_cleanup
from safeloader._machine.ranks import rank_and_world_size
from safeloader._snapshot.program.generators import all_generators
from safeloader._user_code import namespace_of

_T = TypeVar("_T")


def global_generators() -> list[Any]:
    """Python's, NumPy's and torch's generators, in the form that `get_states` takes."""
    return [random, np.random, torch.default_generator]


def get_states(generators: list[Any] | None = None) -> list[Any]:
    """The states of these generators, or of the global ones, as plain Python values."""
    return [_get(one) for one in (global_generators() if generators is None else generators)]


def set_states(states: list[Any], generators: list[Any] | None = None) -> None:
    """Put back the states that `get_states` gave for the same generators."""
    generators = global_generators() if generators is None else generators
    for one, state in zip(generators, states, strict=True):
        _set(one, state)


def copy_of(states: Any) -> Any:
    """Copy generators' states. `deepcopy` would visit each of their thousands of integers."""
    if type(states) is dict:
        return {key: copy_of(value) for key, value in states.items()}
    if type(states) is list:
        return states.copy() if states and type(states[0]) is int else [*map(copy_of, states)]
    return states


def undisturbed(work: Callable[[], _T], held: Sequence[Any] = ()) -> _T:
    """Call `work`, and leave the global generators and the `held` ones as they were."""
    generators = [*global_generators(), *held]
    return with_cleanup(functools.partial(set_states, get_states(generators), generators), work)


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if bits := _bits_of(generator):
        return _plain(bits.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _plain(generator.get_state(legacy=False))
    return generator.getstate()


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy()))
    elif bits := _bits_of(generator):
        bits.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))


def _bits_of(generator: Any) -> Any:
    """The `BitGenerator` that has the state of one of NumPy's newer generators, or else None."""
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    return bits if isinstance(bits, np.random.BitGenerator) else None


def _plain(state: Any) -> Any:
    """Turn the arrays in a NumPy generator's state into lists."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


_SEEDS = struct.Struct("<QQI")
_numpy: Any = np.random
_MANY = 16  # generators in one attribute, beyond which they are seeded only on use


def seed_worker(base_seed: int, worker_id: int) -> None:
    """Seed the global generators as torch's workers do."""
    random.seed(base_seed + worker_id)
    torch.default_generator.manual_seed(base_seed + worker_id)
    np.random.seed(np.random.SeedSequence([worker_id, base_seed]).generate_state(4))


def next_epoch_seed(seed: int) -> int:
    """The seed of the epoch that follows an epoch with this seed."""
    return int(_seeds(f"{seed} next")[0]) >> 1


def seed_globals(key: str) -> None:
    """Seed the three global generators from `key`, each with a stream of its own."""
    for_python, for_torch, for_numpy = _seeds(key)
    random.seed(for_python)
    torch.default_generator.manual_seed(for_torch >> 1)
    np.random.seed(for_numpy)


def _seeds(key: str) -> tuple[Any, ...]:
    """Derive three seeds from `key`: for Python, torch and NumPy.

    Saved states depend on these seeds, so the derivation must never change.
    """
    return _SEEDS.unpack(hashlib.blake2b(key.encode(), digest_size=_SEEDS.size).digest())


class BatchSeeder:
    """Makes a batch's draws depend only on the epoch's seed, the rank and the batch's number.

    It seeds the global generators, and those that the dataset and `collate_fn` hold. A held
    generator's seed also depends on its path, such as `dataset.transform.rng`, so that no two draw
    alike.

    A dataset may have thousands of parts, each with a generator, of which a batch uses a few. Such
    generators are seeded only when a batch first reads them: see `_SeededOnUse`.
    """

    def __init__(self, dataset: object, collate_fn: object, epoch_seed: int) -> None:
        self._prefix, self._key = f"{epoch_seed} {rank_and_world_size()[0]}", ""
        found = all_generators({"dataset": dataset, "collate_fn": collate_fn})
        self._found = found
        self._on_use = _SeededOnUse.for_nodes(found, self._seed_late)
        late = {path for each in self._on_use for path in each.paths.values()}
        self._held = {path: node.obj for path, node in found.items() if path not in late}
        self._seeded: dict[str, Any] = {}  # the earlier states of those that this batch has read
        self._lock = threading.Lock()  # fetch threads may come to one generator together
        self._spare_bits = np.random.MT19937(0)

    def call_in_worker(self, number: int, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call `function` under the seed of the batch with this number."""
        try:
            self._seed(number)
            return function(*arguments)
        finally:
            self._finish()

    def _seed(self, number: int) -> None:
        self._key = f"{self._prefix} {number}"
        seed_globals(self._key)
        for path, generator in self._held.items():
            _seed_one(generator, *_seeds(f"{self._key} {path}"))
        for each in self._on_use:
            each.install()

    def _seed_late(self, path: str, generator: Any) -> None:
        """Seed a generator at its first use in this batch, and save its state for `_finish`."""
        with self._lock:
            if path not in self._seeded and path not in self._held:
                self._seeded[path] = _get(generator)
                _seed_one(generator, *_seeds(f"{self._key} {path}"))

    def _finish(self) -> None:
        """Stop watching for the generators that are seeded on use, and put back their states.

        If the batch has made another way to such a generator, every later batch seeds it at once.
        """
        for each in self._on_use:
            each.remove()
        while self._seeded:
            path, state = self._seeded.popitem()
            node = self._found[path]
            _set(node.obj, state)
            if not _has_one_holder(node):
                self._held[path] = node.obj

    def call(self, number: int, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call `function` under this batch's seed, and leave every generator as it was.

        This is for the trainer, whose own draws must not be disturbed. torch gets one thread
        meanwhile, as in a worker, because the last bits of a sum depend on the number of threads.
        """
        held = [*self._held.values()]
        states = get_states(held)
        pythons, torchs = random.getstate(), torch.default_generator.get_state()
        numpys = get_states([np.random]) if has_cached_gaussian() else None
        bits, threads = _numpy.get_bit_generator(), torch.get_num_threads()

        def seeded() -> _T:
            if threads > 1:
                torch.set_num_threads(1)
            _numpy.set_bit_generator(self._spare_bits)  # far quicker than saving its state
            self._seed(number)
            return function(*arguments)

        def restore() -> None:
            if threads > 1:
                torch.set_num_threads(threads)
            _numpy.set_bit_generator(bits)
            if numpys:
                set_states(numpys, [np.random])
            random.setstate(pythons)
            torch.default_generator.set_state(torchs)
            set_states(states, held)
            self._finish()

        return with_cleanup(restore, seeded)


class _SeededOnUse:
    """A descriptor that seeds the generator in one attribute of a class's instances as it is read.

    It is on the class only while a batch is being made. It suits only a generator that nothing but
    this attribute refers to, since any other way to it would go around the descriptor.
    """

    def __init__(self, cls: type, name: str, seed: Callable[[str, Any], None]) -> None:
        # Each generator's path, by its id. `BatchSeeder` keeps the generators alive.
        self.paths: dict[int, str] = {}
        self._cls, self._name, self._seed = cls, name, seed

    @classmethod
    def for_nodes(
        cls, found: dict[str, Node], seed: Callable[[str, Any], None]
    ) -> list[_SeededOnUse]:
        """Make a descriptor for each class and attribute that has many of these generators."""
        made: dict[tuple[type, str], _SeededOnUse] = {}
        for path, node in found.items():
            owner = node.parent.obj if node.parent and node.step is Step.ATTRIBUTE else None
            is_stored = namespace_of(owner).get(node.key) is node.obj
            is_plain = is_stored and class_attribute(type(owner), node.key) is None
            if is_plain and written_in_python(type(owner)) and _has_one_holder(node):
                key = type(owner), node.key
                made.setdefault(key, cls(*key, seed)).paths[id(node.obj)] = path
        return [each for each in made.values() if len(each.paths) > _MANY]

    def install(self) -> None:
        type.__setattr__(self._cls, self._name, self)

    def remove(self) -> None:
        if vars(self._cls).get(self._name) is self:
            type.__delattr__(self._cls, self._name)

    def __get__(self, instance: object, owner: type) -> Any:
        try:
            generator = namespace_of(instance)[self._name]
        except KeyError:
            raise AttributeError(self._name) from None
        if path := self.paths.get(id(generator)):
            self._seed(path, generator)
        return generator

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: object) -> None:
        del vars(instance)[self._name]


def _has_one_holder(node: Node) -> bool:
    """Whether only one attribute refers to an object, besides its node and this call's argument."""
    return sys.getrefcount(node.obj) <= 3


def _seed_one(generator: Any, for_python: int, for_torch: int, for_numpy: int) -> None:
    """Seed a generator of Python, torch or NumPy in place, with the seed that suits its kind."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(for_torch >> 1)
    elif bits := _bits_of(generator):
        bits.state = type(bits)(for_python).state
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(for_numpy)
        except TypeError:  # it draws from something other than a Mersenne Twister
            name = generator.get_state(legacy=False)["bit_generator"]
            generator.set_state(getattr(np.random, name)(for_python).state)
    else:
        generator.seed(for_python)
