"""Finds which of the user's lines, and which transforms, a sample's time goes to.

`profile_samples` reads batches in this process under `sys.settrace`. Python then calls the `Tracer`
at every function call, and at every line and return of the frames that the tracer asks to follow.
The tracer keeps three accounts:

- **By line.** The time between two events goes to the innermost line of the user's that is running.
  So a line's time includes the libraries that it calls, but no other line of the user's. Where no
  code of the user's is running, the lines of a library's dataset count instead.
- **By transform.** A *pipeline* is a callable object that holds a list of callables, or a module
  with children. That describes the `Compose` of torchvision, albumentations and MONAI,
  `nn.Sequential` and a user's own class alike. A pipeline is recognised as it is called, and each
  of its transforms by the code and the `self` of a new frame. Nothing is wrapped or changed.
- **Decoding.** This is the time inside the functions in `_DECODERS`. A decoder that is written in C
  has no frame, so a line that names one of the `_NATIVE_DECODERS` counts as a whole.

Tracing is slow, so the tracer stops its clock while its own code runs. Every event handler must
call `_pause` first and set `_resumed` last, or that cost would be charged to the user's lines.
"""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import Dataset

from safeloader._bench.streams import OurStream
from safeloader._inspection.graph import class_attribute
from safeloader._interrupts import with_setting
from safeloader._user_code import Line, is_user_file, namespace_of, unwrapped

_LEAST_SHOWN = 0.01  # the smallest share of a sample's time that is printed
_MOST_LINES = 12
_LONGEST_SOURCE = 70  # characters
# Matches "module:function" for the functions that turn a file into pixels or sound.
_DECODERS = re.compile(
    r"(PIL|librosa|torchaudio)\b.*:(open|load)$"
    r"|(torchvision\.io|torchcodec|decord|imageio|skimage\.io|tifffile|soundfile|nibabel|pydicom)\b"
)
_NATIVE_DECODERS = re.compile(r"\b(imread|imdecode|decode_jpeg|ReadImage)\(")


@dataclass(frozen=True)
class LineTime:
    """The time that one line takes for each sample, including the libraries that it calls.

    `share` is its part of a sample's whole time, from 0 to 1.
    """

    __module__ = "safeloader"

    filename: str
    lineno: int
    function: str
    source: str
    seconds: float
    share: float


@dataclass(frozen=True)
class TransformTime:
    """The time that one transform takes for each sample, including the transforms inside it.

    In `Profile.transforms`, those inner transforms come straight after it, with a greater `depth`.
    """

    __module__ = "safeloader"

    name: str
    depth: int
    position: int | None  # in its pipeline's list, or None if no list holds it
    calls: int
    seconds: float
    share: float


@dataclass(frozen=True)
class Profile:
    """Where a sample's time goes. Lines are sorted by time, and transforms are in their order.

    `decoding_share` is the part that well-known decoders of images and sound take, from 0 to 1.
    """

    __module__ = "safeloader"

    samples: int
    seconds_per_sample: float
    lines: tuple[LineTime, ...]
    transforms: tuple[TransformTime, ...]
    decoding_share: float = 0.0

    def __str__(self) -> str:
        shown = [line for line in self.lines[:_MOST_LINES] if line.share >= _LEAST_SHOWN]
        places = [f"{os.path.basename(line.filename)}:{line.lineno}" for line in shown]
        width = max(map(len, places), default=0)
        text = [
            f"A sample takes {_milliseconds(self.seconds_per_sample)} in the main process, "
            f"over {self.samples:,} samples.",
            "By line:",
        ]
        for line, place in zip(shown, places, strict=True):
            text.append(self._row(line.share, f"{place:{width}}  {line.source[:_LONGEST_SOURCE]}"))
        rest = max(0.0, 1 - sum(line.share for line in shown))
        text.append(self._row(rest, "other lines, collating, and the loader itself"))
        if self.transforms:
            text.append("By transform:")
        for each in self.transforms:
            if each.depth <= 1 or each.share >= _LEAST_SHOWN:
                position = "" if each.position is None else f"[{each.position}] "
                text.append(self._row(each.share, f"{'  ' * each.depth}{position}{each.name}"))
        if self.decoding_share > 0.5:
            text.append(
                f"Decoding takes {self.decoding_share:.0%} of a sample's time. To decode each "
                'sample only once, use a safeloader.SharedCache: see "Decoding is the cost" in '
                "docs/tuning.md."
            )
        return "\n".join(text)

    def _row(self, share: float, what: str) -> str:
        """Format one line of the text: a share of a sample's time, that time, and its cause."""
        return f"{share:6.0%} {_milliseconds(share * self.seconds_per_sample):>11}  {what}".rstrip()


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3f} ms"


def profile_samples(dataset: Any, arguments: dict[str, Any], seconds: float) -> Profile:
    """Read batches in this process for about `seconds`, and return where the time went.

    torch is limited to one thread, as it is in a worker. The first batch is not timed, since it
    pays for imports and for opening files.
    """
    on_host = arguments | {"fetch_threads": 1, "device": None, "pin_memory": False}
    with contextlib.ExitStack() as undo:
        stream = undo.enter_context(contextlib.closing(OurStream(dataset, **on_host)))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stream.pull()
        untimed, deadline, tracer = stream.samples, time.perf_counter() + seconds, Tracer()
        with_setting(sys.settrace, sys.gettrace(), tracer.on_call, _pull_until, stream, deadline)
        return summarise(tracer, max(1, stream.samples - untimed))


def _pull_until(stream: OurStream, deadline: float) -> None:
    stream.pull()
    while time.perf_counter() < deadline:
        stream.pull()


def summarise(tracer: Tracer, samples: int) -> Profile:
    """Turn the tracer's totals, which cover `samples` samples, into times for each sample."""
    total = sum(tracer.lines.values()) or 1e-9

    def transforms(outer: Timing, depth: int) -> Iterator[TransformTime]:
        for (at, name, _), timing in sorted(outer.inner.items(), key=lambda item: item[0][0]):
            times = timing.seconds / samples, timing.seconds / total
            yield TransformTime(name, depth, at if at >= 0 else None, timing.calls, *times)
            yield from transforms(timing, depth + 1)

    lines = [
        LineTime(*line, linecache.getline(*line[:2]).strip(), seconds / samples, seconds / total)
        for line, seconds in sorted(tracer.lines.items(), key=lambda item: -item[1])
        if line is not None
    ]
    decoding = dict(tracer.decoding)
    for line, seconds in tracer.lines.items():
        if line and _NATIVE_DECODERS.search(linecache.getline(*line[:2])):
            decoding[line] = seconds
    pipelines = tuple(transforms(tracer.pipelines, 0))
    return Profile(
        samples, total / samples, tuple(lines), pipelines, sum(decoding.values()) / total
    )


# ---- The tracer ----


# The names of the functions by which an object is called, and by which a dataset is read.
_CALLS = {"__call__", nn.Module.__call__.__name__}
_READS = {"__getitem__", "__getitems__", "__iter__"}

# Tells transforms apart: the position in a pipeline or -1, the name, and the members' names.
_Key = tuple[int, str, tuple[str, ...]]


@dataclass
class Timing:
    """The totals for one transform. `inner` has the totals for the transforms that it called."""

    calls: int = 0
    seconds: float = 0.0
    inner: dict[_Key, Timing] = field(default_factory=dict)


class _Member(NamedTuple):
    """One transform of a pipeline, and how to recognise a frame that runs it."""

    name: str
    code: CodeType | None
    owner: object  # the frame's first argument, or None for a plain function


@dataclass
class _Call:
    """A transform or a pipeline that is running."""

    frame: FrameType
    owner: object
    timing: Timing
    began: float
    members: list[_Member]
    next_position: int = 0  # of the member that is expected to run next


class Tracer:
    """Times lines and transforms. Pass its `on_call` to `sys.settrace`."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.lines: dict[Line | None, float] = defaultdict(float)  # None: outside every line
        self.decoding: dict[Line | None, float] = defaultdict(float)  # the part of each line's time
        self.pipelines = Timing()
        self._clock = clock
        self._elapsed = 0.0  # the time so far, without the tracer's own
        self._resumed = clock()
        self._frames: list[FrameType] = []  # the running frames whose lines count, innermost last
        self._line: Line | None = None
        self._calls: list[_Call] = []
        self._decoder: FrameType | None = None  # the outermost running frame of a decoder

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Handle a new frame. Returns the function that follows it, or None to ignore it."""
        self._pause()
        is_transform = self._enter_transform(frame)
        frame.f_trace_lines = counts = self._has_lines_that_count(frame)
        if counts:
            self._frames.append(frame)
        elif self._decoder is None and _is_decoder(frame):
            self._decoder = frame
        self._resumed = self._clock()
        return self._on_event if counts or is_transform or frame is self._decoder else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Handle a new line, an exception or a return in a frame that is being followed."""
        self._pause()
        if event == "return":
            if frame is self._decoder:
                self._decoder = None
            if self._frames and self._frames[-1] is frame:
                self._frames.pop()
            if self._calls and self._calls[-1].frame is frame:
                call = self._calls.pop()
                call.timing.seconds += self._elapsed - call.began
        self._line = _line_of(self._frames[-1]) if self._frames else None
        self._resumed = self._clock()
        return self._on_event

    def _pause(self) -> None:
        """Stop the clock, and add the time since the last event to the line that was running."""
        seconds = self._clock() - self._resumed
        self._elapsed += seconds
        self.lines[self._line] += seconds
        if self._decoder is not None:
            self.decoding[self._line] += seconds

    def _has_lines_that_count(self, frame: FrameType) -> bool:
        """Whether the frame is the user's, or reads a library's dataset outside the user's code."""
        if _is_users(frame):
            return True
        reads = frame.f_code.co_name in _READS and Dataset in type(_first_argument(frame)).__mro__
        return reads and not any(map(_is_users, self._frames))

    def _enter_transform(self, frame: FrameType) -> bool:
        """Start timing the frame if it runs a transform or a pipeline. Returns whether it does."""
        caller = self._calls[-1] if self._calls else None
        if caller and (position := _position(frame, caller)) is not None:
            caller.next_position = position + 1
            name, _, owner = caller.members[position]
        elif frame.f_code.co_name in _CALLS:
            owner = _first_argument(frame)
            # One call may pass through several frames of the same object, as a module's does.
            if (caller and caller.owner is owner) or not _members(owner):
                return False
            position, name = -1, type(owner).__name__
        else:
            return False
        members = _members(owner)
        key = position, name, tuple(member.name for member in members)
        timing = (caller.timing if caller else self.pipelines).inner.setdefault(key, Timing())
        timing.calls += 1
        self._calls.append(_Call(frame, owner, timing, self._elapsed, members))
        return True


def _is_users(frame: FrameType) -> bool:
    """Whether the user wrote the frame's code. A dataclass's generated code does not count."""
    file = frame.f_code.co_filename
    generated = file.startswith("<") and frame.f_globals.get("__name__") != "__main__"
    return is_user_file(file) and not generated


def _is_decoder(frame: FrameType) -> bool:
    return bool(_DECODERS.match(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"))


def _line_of(frame: FrameType) -> Line:
    code = frame.f_code
    return Line(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name)


def _position(frame: FrameType, pipeline: _Call) -> int | None:
    """Return the position in the pipeline of the transform that the frame runs, or None.

    Several may match, as in `Compose([flip, crop, flip])`. Then the first that has not run yet is
    taken.
    """
    found = [
        position
        for position, (_, code, owner) in enumerate(pipeline.members)
        if code is frame.f_code and (owner is None or owner is _first_argument(frame))
    ]
    return min(found, key=lambda position: position < pipeline.next_position, default=None)


def _first_argument(frame: FrameType) -> object:
    """Return the frame's first argument, which is `self` for a method, or None if it has none."""
    code = frame.f_code
    if code.co_argcount:
        return frame.f_locals.get(code.co_varnames[0])
    if code.co_flags & inspect.CO_VARARGS:  # as in a decorator's wrapper
        arguments = frame.f_locals.get(code.co_varnames[code.co_kwonlyargcount])
        return arguments[0] if type(arguments) is tuple and arguments else None
    return None


def _members(pipeline: object) -> list[_Member]:
    """Describe each transform of a pipeline. The list is empty for any other object."""
    return [_describe(transform) for transform in _transforms(pipeline)]


def _transforms(pipeline: object) -> Iterator[object]:
    """Yield the callables in the object's lists and tuples, and the children of a module."""
    for value in namespace_of(pipeline).values() if callable(pipeline) else ():
        if type(value) in (list, tuple) and all(map(callable, value)):
            yield from (item for item in value if not isinstance(item, type))
    if isinstance(pipeline, nn.Module):
        for child in pipeline if isinstance(pipeline, nn.Sequential) else pipeline.children():
            yield from child if isinstance(child, nn.ModuleList) else [child]


def _describe(transform: Any) -> _Member:
    """Work out a transform's name, and the code that runs when it is called."""
    if inspect.isfunction(transform := unwrapped(transform)):
        return _Member(transform.__name__, transform.__code__, None)
    call = class_attribute(type(transform), "__call__")
    return _Member(type(transform).__name__, getattr(call, "__code__", None), transform)
