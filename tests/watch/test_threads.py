"""Looking at a thread that runs must not change when, or on which thread, its variables die."""

import gc
import sys
import threading

import pytest

from safestep.watch.hangs.threads import TrainingThread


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
    gc.disable()  # hypothesis runs Python code in each collection
    try:
        watcher.start()
        while watcher.is_alive():
            guarded()
    finally:
        gc.enable()
        sys.setswitchinterval(interval)
    assert sys._getframe().f_code.co_name in set.intersection(*looks)
    assert freed_on == {threading.get_ident()}
