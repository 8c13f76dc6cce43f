"""The frames that the watchdog looks for exist in the installed frameworks."""

import importlib.util
import re
from pathlib import Path

import pytest

from safestep.watch import source

PLACES = [
    *(place for places in source.ACTIVITIES.values() for place in places),
    *(place for places in source.COLLECTIVES.values() for place in places),
    *source.GATHERS,
    *source.NATIVE_WAITS,
    source.WORKER_LOOP,
    source.DEVICE_SYNC,
    source.ELASTIC_RECORD,
]


@pytest.fixture(scope="module")
def framework_files():
    packages = [
        "torch",
        "deepspeed",
        "transformers",
        "accelerate",
        "lightning",
        "pytorch_lightning",
    ]
    roots = [Path(importlib.util.find_spec(name).origin).parent for name in packages]
    return [str(path) for root in roots for path in root.rglob("*.py")]


@pytest.mark.parametrize("known", PLACES, ids=lambda known: ":".join(known[:2]))
def test_each_frame_that_is_looked_for_exists(framework_files, known):
    path, function, *local = known
    sources = [Path(file).read_text() for file in framework_files if file.endswith(path)]
    signature = rf"def {function}\([^)]*{''.join(local)}"
    assert any(re.search(signature, source) for source in sources)
