"""What reaches the user's eyes and handlers, however the script has set up logging."""

import logging
import logging.config
import sys
from pathlib import Path

import pytest

from safestep.events import Event, Show, emit, log
from tests.harness import run_job


def to_console(level="WARNING", **more):
    handlers = {"console": {"class": "logging.StreamHandler"}}
    root = {"handlers": ["console"], "level": level}
    logging.config.dictConfig({"version": 1, "handlers": handlers, "root": root, **more})


BOTH = ["safestep: a notice", "safestep: a warning"]
SETUPS = {
    "none": (lambda: None, BOTH),
    "dictConfig": (to_console, BOTH),
    "an empty dictConfig": (lambda: logging.config.dictConfig({"version": 1}), BOTH),
    "errors only": (lambda: to_console("ERROR"), []),
    "our level": (lambda: to_console(loggers={"safestep": {"level": "WARNING"}}), BOTH[1:]),
    "logging.disable": (lambda: logging.disable(logging.INFO), BOTH[1:]),
    "disabled by name": (lambda: setattr(logging.getLogger("safestep"), "disabled", True), []),
}


def speak(setup):
    logging.root.handlers.clear()
    SETUPS[setup][0]()
    emit(Event("a notice", show=Show.INFO))
    emit(Event("a warning"))


@pytest.mark.parametrize("setup", SETUPS)
def test_only_a_deliberate_setting_mutes_us(setup):
    job = run_job(speak, setup, world=1, backend=None)
    assert job.outputs[0].splitlines() == SETUPS[setup][1]


def log_to_everything():
    from rich.logging import RichHandler

    handlers = [logging.StreamHandler(), logging.StreamHandler(sys.stdout), RichHandler()]
    logging.basicConfig(handlers=[*handlers, logging.FileHandler("log")], force=True)
    log.log_fatal("the end")
    return Path("log").read_text()


def test_a_fatal_event_skips_the_handlers_that_would_print_it_again():
    job = run_job(log_to_everything, world=1, backend=None)
    assert (job.results, job.outputs) == (["ERROR:safestep:safestep: the end\n"], [""])
