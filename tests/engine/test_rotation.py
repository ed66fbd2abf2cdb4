"""torch's rules for the rotation hold for any order in which workers finish."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from safeloader._batches.messages import Done
from safeloader._engine.scheduling import Limits, Rotation
from safeloader._engine.tasks import Position, Task

workers, prefetch = st.integers(1, 5), st.integers(1, 3)


def rotating(workers, prefetch, in_order):
    scheduler = Rotation(Limits(prefetch, in_order, False, 0, 0), workers)
    scheduler.begin(Position())
    return scheduler


def run(scheduler, count, make, rng, capacity):
    """Drive it as the iterator does. Each worker finishes its own tasks in order."""
    numbers, queues, handed = iter(range(count)), {}, []
    while True:
        while scheduler.has_room() and (number := next(numbers, None)) is not None:
            scheduler.submit(task := Task(number, None, message=b""))
            queues.setdefault(task.worker, []).append(number)
        assert len(scheduler.queue.open) <= capacity
        if not scheduler.queue.open:
            return handed
        task = scheduler.take() if rng.random() < 0.6 or not any(queues.values()) else None
        if task is None:
            worker = rng.choice([worker for worker, queue in queues.items() if queue])
            number, batch = queues[worker].pop(0), make(worker)
            scheduler.on_result(worker, number, Done(number, batch, exhausted=batch == "ended"))
        elif not task.result.exhausted:
            handed.append(task)


@given(workers, prefetch, st.integers(0, 40), st.randoms(use_true_random=True))
def test_in_order_batch_k_is_made_by_worker_k_modulo_n(workers, prefetch, count, rng):
    handed = run(rotating(workers, prefetch, True), count, str, rng, workers * prefetch)
    assert [(task.number, task.worker) for task in handed] == [
        (k, k % workers) for k in range(count)
    ]


@given(workers, prefetch, st.integers(0, 40), st.randoms(use_true_random=True))
def test_out_of_order_each_batch_comes_once_as_it_arrives(workers, prefetch, count, rng):
    clock = itertools.count()
    scheduler = rotating(workers, prefetch, False)
    handed = run(scheduler, count, lambda _: next(clock), rng, workers * prefetch)
    assert sorted(task.number for task in handed) == list(range(count))
    assert [task.result.batch for task in handed] == list(range(count))


@given(
    st.lists(st.integers(0, 8), min_size=1, max_size=5),
    prefetch,
    st.booleans(),
    st.randoms(use_true_random=True),
)
def test_streams_take_turns_until_each_has_ended(lengths, prefetch, in_order, rng):
    streams = [iter([(step, worker) for step in range(n)]) for worker, n in enumerate(lengths)]
    scheduler = rotating(len(lengths), prefetch, in_order)
    capacity = len(lengths) * prefetch
    handed = run(scheduler, 10**6, lambda worker: next(streams[worker], "ended"), rng, capacity)
    results = [task.result.batch for task in handed]
    in_turn = sorted((step, worker) for worker, n in enumerate(lengths) for step in range(n))
    assert (results if in_order else sorted(results)) == in_turn


def test_out_of_order_a_slow_worker_gets_no_more_than_its_share():
    scheduler = rotating(2, 2, False)
    for number in range(20):
        if not scheduler.has_room():
            scheduler.on_result(1, scheduler.queue.unfinished(1)[0].number, "done")
            scheduler.take()
        assert scheduler.has_room()
        scheduler.submit(Task(number, None))
    assert [task.number for task in scheduler.queue.tasks_of(0)] == [0, 2]
