"""Looking at a thread that runs must not crash it, or change how its variables die."""

import gc
import sys
import threading
import time

import pytest

from safestep.watch import threads
from safestep.watch.advice.evidence import read_signal
from safestep.watch.threads import TrainingThread
from tests.harness import run_ranks


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 can still hold one, under pytest")
def test_a_look_never_holds_a_frame_past_its_return():
    # torch keeps guards of a thread's state in variables, as when it prints a tensor.
    training, looks, freed_on = TrainingThread(), [], set()

    class Guard:
        def __del__(self):
            freed_on.add(threading.get_ident())

    def guarded():
        _guard = Guard()
        for _ in range(20):
            pass

    def look():
        for _ in range(2000):
            training.instruction()
            looks.append({frame.f_code.co_name for frame, _ in training.stack(False)})

    watcher, interval = threading.Thread(target=look), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        watcher.start()
        while watcher.is_alive():
            guarded()
    finally:
        sys.setswitchinterval(interval)
    assert sys._getframe().f_code.co_name in set.intersection(*looks)
    assert freed_on == {threading.get_ident()}


def look_while_collections_let_the_thread_run(look):
    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0.0005)

    def train():
        while True:
            descend(800)
            time.sleep(0.0005)

    threading.Thread(target=train, daemon=True).start()
    gc.callbacks.append(lambda *_: time.sleep(0.0007))  # as a tensor's destructor may
    deepest = 0
    for _ in range(200):
        deepest = max(deepest, *map(len, look().values()))
        time.sleep(0.0003)
    return deepest


@pytest.mark.parametrize("look", [threads.stacks_with_variables, threads.stacks_without_variables])
def test_a_look_at_frames_that_are_returning_does_not_crash(look):
    [deepest] = run_ranks(look_while_collections_let_the_thread_run, look, world=1, backend=None)
    assert deepest > 800


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_a_look_leaves_the_collector_as_the_script_set_it(switch):
    switch()
    try:
        threads.stacks_without_variables()
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


def test_code_with_a_constant_that_cannot_be_hashed_is_read():
    code = compile("sys._getframe()", "compiled", "eval")
    frame = eval(code.replace(co_consts=(*code.co_consts, {})))
    assert read_signal([frame]) == ""
