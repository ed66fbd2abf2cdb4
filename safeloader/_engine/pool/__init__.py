"""The warm worker processes that all loaders share.

`pool` starts, lends and ends workers, and `needs` says which worker may serve which loader.
`process` is the trainer's handle on one worker, and `reports` says what a dead or stuck worker was
doing.
"""

from safeloader._engine.pool.needs import InitFunction, Needs
from safeloader._engine.pool.pool import shared_pool
from safeloader._engine.pool.process import Died, Worker, close_all
from safeloader._engine.pool.reports import death_of, stacks_of

__all__ = [
    "Died",
    "InitFunction",
    "Needs",
    "Worker",
    "close_all",
    "death_of",
    "shared_pool",
    "stacks_of",
]
