"""Says what a dead or stuck worker was doing, from its status page and its stack dump."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Sequence

from safeloader._batches.batches import describe
from safeloader._batches.messages import REPLAY, Batching
from safeloader._compat.forked import LOST_EXIT_CODE
from safeloader._engine.pool.process import Worker
from safeloader._engine.scheduling import Death
from safeloader._engine.tasks import Task
from safeloader._process import status
from safeloader._user_code import is_user_file

_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_SIGKILL = 9
_WINDOWS_ERRORS = 0xC0000000
_FRAMES_SHOWN = 12
_MEMORY = (
    "SIGKILL most often means that the system ran out of memory. Fix: lower num_workers, "
    "prefetch_factor or batch_size, or look for a sample that needs far more than the others."
)


def death_of(worker: Worker, worker_id: int, batching: Batching, tasks: list[Task]) -> Death:
    """Describe a worker's death, from its exit code, its status page and its stack dump."""
    code = worker.exit_code()
    stage, batch, position = worker.stage, worker.words[status.BATCH], worker.words[status.POSITION]
    dumped = worker.read_log()
    lines = [
        f"DataLoader worker (pid {worker.pid}, number {worker_id}) exited unexpectedly: "
        f"{_ending(code)} while {_doing(worker, batching, tasks)}.",
        *(line for line in dumped.splitlines() if line.startswith("Raised ")),
        *_stack(dumped),
        *([_MEMORY] if code == -_SIGKILL else []),
    ]
    cause: object = None
    fatal = None
    if stage >= status.FETCHING and batch != REPLAY:
        # With fetch threads, the fatal sample is unknown. The batch is retried without threads, so
        # a second death will name the sample.
        cause, fatal = (stage, batch, position if batching.threads == 1 else None), batch
    elif stage != status.IDLE and code not in (-_SIGKILL, LOST_EXIT_CODE):
        cause = stage, worker_id
    return Death("\n".join(lines), cause, fatal)


def _ending(code: int | None) -> str:
    """Put an exit code into words, as in "it ended with exit code 1"."""
    if code is None:
        return "it closed its connection"
    if code == LOST_EXIT_CODE and os.name != "nt":
        return "it ended, with an exit code that was lost with the importing process,"
    if code >= _WINDOWS_ERRORS:
        return f"it crashed with Windows status {code:#X}"
    if code >= 0:
        return f"it ended with exit code {code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"it was killed by signal {names.get(-code, -code)} ({signal.strsignal(-code)})"


def stacks_of(stuck: Sequence[tuple[int, Worker, list[Task]]], batching: Batching) -> str:
    """Ask these workers to dump their stacks, and describe what each is doing."""
    for _, worker, _ in stuck:
        worker.read_log()
        worker.dump_stack()
    time.sleep(0.2)
    lines = []
    for worker_id, worker, tasks in stuck:
        lines.append(f"Worker {worker_id} (pid {worker.pid}) is {_doing(worker, batching, tasks)}.")
        lines += _stack(worker.read_log())
    return "\n".join(lines)


def _doing(worker: Worker, batching: Batching, tasks: list[Task]) -> str:
    """Say what a worker is doing, from its status page. `tasks` are its unfinished tasks."""
    stage, batch = worker.stage, worker.words[status.BATCH]
    if stage >= status.FETCHING and batch == REPLAY:
        return "replaying batches that were already handed out"
    for task in tasks:
        if task.number == batch:
            return describe(batching, stage, status.positions(worker.words), task.indices)
    return status.DOING[stage]


def _stack(dumped: str) -> list[str]:
    """Pick the frames to show from a faulthandler dump, and return them outermost first.

    A dump may hold the stacks of several threads. A thread that was in the user's code is
    preferred.
    """
    stacks = [
        [[*map(_unescaped, frame)] for frame in _FRAME.findall(text) if frame[0] != "<string>"]
        for text in reversed(dumped.split("(most recent call first)"))
    ]
    in_users = (stack for stack in stacks if any(is_user_file(path) for path, _, _ in stack))
    frames = next(in_users, None) or next(filter(None, stacks), [])
    own = [at for at, (path, _, _) in enumerate(frames) if is_user_file(path)]
    shown = frames[: own[-1] + 1] if own else frames[:_FRAMES_SHOWN]
    if len(shown) > _FRAMES_SHOWN:
        shown = [*shown[:3], *(frames[at] for at in own[:_FRAMES_SHOWN] if at >= 3)]
    return [f"  {path}:{line}, in {name}" for path, line, name in reversed(shown)]


def _unescaped(text: str) -> str:
    """Undo faulthandler's escapes, unless they are the backslashes of a Windows path."""
    return text if os.path.exists(text) else _ESCAPE.sub(lambda x: chr(int(x[1][1:], 16)), text)
