"""Which native function a thread is in, read from its bytecode on whichever Python runs this."""

import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest

from safestep.watch.hangs.native_call import NativeCall, ResultOf, native_call_of
from tests.watch.support import wait_until


def seen_in(body, look=native_call_of):
    """Runs `body` in a thread until it blocks on `lock`, and returns what is seen of it."""
    lock = threading.Lock()
    lock.acquire()
    holder = SimpleNamespace(lock=lock, locks=[None, lock], by_name={"a": lock}, wait=lock.acquire)
    names = {"shared": lock, "get": lambda *_, **__: lock, "lock": lock, "holder": holder}
    exec(f"def run(lock, holder, started):\n    started.append(1)\n    {body}", names)
    started = []
    thread = threading.Thread(target=names["run"], args=(lock, holder, started))
    thread.start()
    try:
        wait_until(lambda: started)
        places = []
        while len(places) < 3 or len(set(places[-3:])) > 1:
            time.sleep(0.01)
            places.append(sys._current_frames()[thread.ident].f_lasti)
        return look(sys._current_frames()[thread.ident]), names
    finally:
        lock.release()
        thread.join()


@pytest.mark.parametrize(
    "body",
    [
        "lock.acquire()",
        "shared.acquire()",
        "holder.lock.acquire()",
        "holder.locks[-1].acquire()",
        "i = 1; holder.locks[i].acquire()",
        "holder.by_name['a'].acquire()",
        "[each.acquire() for each in [lock]]",
        "f = lambda: lock; x = (1, lock.acquire())",
        "for each in [lock]:\n        each.acquire()",
    ],
)
def test_the_object_of_a_call_is_found(body):
    call, names = seen_in(body)
    assert (call.name, call.arguments) == ("acquire", 0)
    assert call.owner is names["lock"]


@pytest.mark.parametrize(
    ("arguments", "count"), [("True", 1), ("bool(1 + 1), timeout=max(30, 9)", 2)]
)
def test_arguments_are_counted_and_passed_over(arguments, count):
    call, names = seen_in(f"lock.acquire({arguments})")
    assert (call.name, call.arguments, call.owner) == ("acquire", count, names["lock"])


def test_a_name_says_nothing_of_the_function_behind_it():
    call, names = seen_in("holder.wait()")
    assert call == NativeCall("wait", 0, names["lock"].acquire, names["holder"])


def test_a_result_is_known_by_the_function_that_gave_it():
    call, names = seen_in("get([1, 2], flag=True).acquire()")
    assert call.owner == ResultOf(names["get"])


@pytest.mark.parametrize("body", ["(lock if holder else holder).acquire()", "lock.acquire(*[])"])
def test_what_cannot_be_followed_is_unknown(body):
    call, _ = seen_in(body)
    assert call.owner is None


def test_a_look_keeps_none_of_the_threads_objects_alive():
    class Batch:
        pass

    def train():
        batch = Batch()
        references.append(weakref.ref(batch))
        first.acquire()
        del batch
        second.acquire()

    references, first, second = [], threading.Lock(), threading.Lock()
    first.acquire(), second.acquire()
    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    wait_until(lambda: native_call_of(sys._current_frames()[thread.ident]).owner is first)
    first.release()
    wait_until(lambda: references[0]() is None, deadline_s=10)
    second.release()
