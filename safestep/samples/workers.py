"""Runs our code in a DataLoader's new workers. It does not import torch."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any


def start_method_of(loader: Any) -> str:
    return (loader.multiprocessing_context or multiprocessing).get_start_method()


@contextlib.contextmanager
def before_worker_init(loader: Any, function: Callable[[int], None]) -> Iterator[None]:
    """Workers that start within this block call ``function`` before their ``worker_init_fn``."""
    given = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_call_both, function, given)
    try:
        yield
    finally:
        loader.worker_init_fn = given


def _call_both(ours: Callable[[int], None], given: Any, worker_id: int) -> None:
    ours(worker_id)
    if given is not None:
        given(worker_id)
