"""Whatever the order of arrivals, deaths and timeouts, a scheduler loses nothing.

The workers here are lists. A result holds every task that its worker has made, as a real batch
depends on them through the worker's random generators.
"""

import pickle
import random
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from safeloader._batches.messages import Done, Returned
from safeloader._engine.scheduling import Balancing, Death, Limits, Lost, Phase, Rotation, Silence
from safeloader._engine.scheduling import scheduler as commands
from safeloader._engine.tasks import Position, Task

State = commands.WorkerState


class Process:
    def __init__(self, log):
        self.made = pickle.loads(log.snapshot) if log and log.snapshot else []
        self.made += [indices for _, indices in log.since] if log else []
        self.inbox = deque(["load"])


class Run:
    """Drives a scheduler as the iterator does, and lets chance choose each event."""

    def __init__(self, scheduler, rng, deaths=0.0, resizes=0.0, races=0.0):
        self.scheduler, self.rng, self.deaths, self.resizes = scheduler, rng, deaths, resizes
        self.races = races
        self.processes, self.warnings, self.clock, self.makings = {}, [], 0.0, []

    def run_commands(self):
        scheduler = self.scheduler
        while scheduler.commands:
            match command := scheduler.commands.popleft():
                case commands.Start(worker, log):
                    self.processes[worker] = Process(log)
                    scheduler.on_state(worker, self.rng.choice([State.LOADING, State.STARTING]))
                case commands.Warn(text):
                    self.warnings.append(text)
                case commands.Release(worker):
                    assert not any(type(x) is tuple for x in self.processes.pop(worker).inbox)
                case commands.Revoke(worker):
                    self.revoke(worker)
                case commands.Rewind(worker):
                    self.processes[worker].inbox.append("rewind")
                case Task():
                    self.processes[command.worker].inbox.append((command.number, command.message))

    def revoke(self, worker):
        inbox, count = self.processes[worker].inbox, 0
        while inbox and type(inbox[-1]) is tuple and len(inbox) > 1:
            inbox.pop()
            count += 1
        if inbox and type(inbox[0]) is tuple and self.rng.random() < self.races:
            inbox[0] = Returned(inbox[0][0], serial=0)  # the worker was just about to begin it
        self.scheduler.on_revoked(worker, count)

    def work(self, worker):
        process, scheduler = self.processes[worker], self.scheduler
        message = process.inbox.popleft()
        if message == "load":
            scheduler.on_state(worker, State.READY)
        elif message == "rewind":
            scheduler.on_rewound(worker, pickle.dumps(process.made))
        elif type(message) is Returned:
            scheduler.on_returned(worker, message.number)
        else:
            number, indices = message
            process.made.append(indices)
            self.makings.append(indices)
            snapshot = pickle.dumps(process.made) if self.rng.random() < 0.3 else None
            scheduler.on_result(worker, number, Done(number, [*process.made], snapshot=snapshot))

    def happen(self):
        scheduler, rng, chance = self.scheduler, self.rng, self.rng.random()
        busy = [worker for worker, process in self.processes.items() if process.inbox]
        assert busy, "it would wait for ever"
        if chance < self.deaths and self.processes:
            worker = rng.choice([*self.processes])
            del self.processes[worker]
            scheduler.on_death(worker, Death("killed"))
        elif chance > 1 - self.resizes:
            scheduler.resize(rng.randint(1, 4))
        elif 0.4 < chance < 0.5:
            self.clock += scheduler.seconds_to_wait()
            scheduler.on_silence(self.clock, starting=False)
        else:
            self.work(rng.choice(busy))
        self.run_commands()

    def epoch(self, name, length, stop=None):
        """The results that are handed out. The last is `Lost` if the epoch failed."""
        scheduler, handed, numbers = self.scheduler, [], deque(range(length))
        if self.clock:
            scheduler.rewind()
            self.run_commands()
            while scheduler.phase is Phase.REWINDING:
                self.happen()
            if scheduler.lost:
                return [scheduler.lost]
        self.clock += 1
        scheduler.begin(Position())
        self.run_commands()
        while True:
            while numbers and scheduler.has_room():
                number = numbers.popleft()
                scheduler.submit(Task(number, None, message=f"{name}{number}".encode()))
                self.run_commands()
            if not scheduler.queue.open or len(handed) == stop:
                return handed
            while not (task := scheduler.take()):
                self.happen()
            handed.append(task.result)
            if type(task.result) is Lost:
                return handed
            position, taken = scheduler.position, {done.number for done in handed}
            assert set(range(position.number)) - position.missing == taken


counts, lengths, seeds = st.integers(1, 4), st.integers(0, 25), st.randoms(use_true_random=True)
limits = st.builds(
    Limits, st.integers(1, 3), st.booleans(), st.just(False), st.just(0), st.just(1000)
)


@settings(max_examples=300)
@given(limits, counts, lengths, st.none() | lengths, seeds)
def test_in_rotation_deaths_change_no_batch_of_any_epoch(limits, count, length, stop, rng):
    limits = limits._replace(in_order=True)
    calm, stormy = (
        Run(Rotation(limits, count), rng),
        Run(Rotation(limits, count), rng, deaths=0.05),
    )
    for name, cut in (("a", stop), ("b", None), ("c", None)):
        expected, got = (run.epoch(name, length, cut) for run in (calm, stormy))
        assert [(x.number, x.batch) for x in got] == [(x.number, x.batch) for x in expected]
    assert [done.number for done in expected] == list(range(length)) and not calm.warnings


@settings(max_examples=300)
@given(limits, counts, lengths, st.sampled_from([0, 0.05]), seeds)
def test_balanced_each_batch_comes_once_as_workers_come_and_go(limits, count, length, deaths, rng):
    run = Run(Balancing(limits, count), rng, deaths, resizes=0.1, races=0.5)
    for name in "ab":
        handed = run.epoch(name, length)
        numbers = [done.number for done in handed]
        assert (numbers if limits.in_order else sorted(numbers)) == list(range(length))
        assert all(done.batch[-1] == f"{name}{done.number}".encode() for done in handed)
    assert deaths or len(run.makings) == len(set(run.makings))


@settings(max_examples=300)
@given(limits, st.sampled_from([Rotation, Balancing]), counts, st.integers(0, 2), seeds)
def test_with_too_many_deaths_the_batches_before_the_error_are_whole(
    limits, kind, count, most, rng
):
    run = Run(kind(limits._replace(max_restarts=most), count), rng, deaths=0.1)
    *before, last = run.epoch("a", 20)
    numbers = [done.number for done in before]
    assert len(set(numbers)) == len(numbers) and len(run.warnings) <= most
    assert not limits.in_order or numbers == list(range(len(numbers)))
    assert f"max_restarts={most}" in last.text if type(last) is Lost else len(before) == 19


def started(kind=Rotation, count=2, **changes):
    run = Run(kind(Limits(2, True, False, 0, 3)._replace(**changes), count), random.Random(0))
    run.epoch("a", 10, stop=0)
    return run.scheduler, run


def test_a_timeout_counts_from_the_last_step_and_leaves_out_starting():
    scheduler, _ = started(timeout=2)
    scheduler.on_activity(0)
    waits = [(5, True), (6.5, False), (7.5, False)]
    verdicts = [scheduler.on_silence(*wait) for wait in waits]
    assert verdicts == [Silence.GO_ON, Silence.GO_ON, Silence.TIMED_OUT]
    assert scheduler.on_silence(400, starting=True) is Silence.TIMED_OUT
    assert scheduler.phase is Phase.RUNNING


def test_a_stall_is_told_once():
    scheduler, _ = started()
    scheduler.on_activity(0)
    verdicts = [scheduler.on_silence(now, False) for now in (299, 301, 900)]
    assert verdicts == [Silence.GO_ON, Silence.STALLED, Silence.GO_ON]


def test_an_ended_epoch_hands_out_nothing():
    scheduler, _ = started()
    scheduler.end()
    assert scheduler.phase is Phase.ENDED and scheduler.take() is None


def test_one_cause_may_kill_once():
    scheduler, run = started()
    for phase in (Phase.RUNNING, Phase.FAILING):
        scheduler.on_death(0, Death("killed", cause="sample 7"))
        run.run_commands()
        assert scheduler.phase is phase
    assert "twice" in scheduler.take().result.text


def test_a_task_behind_a_slow_one_goes_to_the_idle_worker():
    scheduler, run = started(Balancing)
    for worker in (0, 1):
        run.work(worker)
        run.run_commands()
    slow = scheduler.queue.open[0].worker
    for _ in range(3):
        while run.processes[1 - slow].inbox:
            run.work(1 - slow)
        scheduler.on_silence(0, starting=False)
        run.run_commands()
    assert [task.number for task in scheduler.queue.finished()] == [1, 2, 3]
