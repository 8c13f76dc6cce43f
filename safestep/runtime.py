"""The one object that holds this process's state, so that ``unpatch_all()`` resets one thing.

Never imports torch: ``patch_all()`` may run before a script has set the variables that torch reads.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypeVar

from safestep.errors import PolicyError
from safestep.policy import Policy, job_options_set_by
from safestep.status import Status
from safestep.timing import Timing

_State = TypeVar("_State")


class Runtime(dict[type, Any]):
    """``runtime[SomeState]`` is the process's one ``SomeState()``, made at its first use.

    So a higher layer keeps its state here, though this module cannot import it. A state may have
    the methods ``close()`` and ``after_fork()``, and with ``outlasts_reset = True`` it is kept
    by ``unpatch_all()``. This is a dict, so a lookup costs no Python call.
    """

    def __init__(self) -> None:
        self.status = Status()
        self.timing = Timing()
        # The job options in force. None until the first entry point has started the job.
        self.options: Policy | None = None
        # The policy of patch_all(), while that is on.
        self.policy: Policy | None = None
        # False if only SAFESTEP_ENABLE or `safestep run` has turned safestep on.
        self.has_asked = True
        # Kept by reset(), so that one process writes to one folder.
        self.run_name: str | None = None

    if TYPE_CHECKING:

        def __getitem__(self, kind: type[_State]) -> _State: ...

    def __missing__(self, kind: type[_State]) -> _State:
        return self.setdefault(kind, kind())

    def reset(self) -> None:
        """Close every state, the newest first, and forget it."""
        self.options = self.policy = None
        self.has_asked = True
        self._call_on_states("close")
        for kind in [kind for kind in self if not getattr(kind, "outlasts_reset", False)]:
            del self[kind]
        self.status.reset()

    def after_fork(self) -> None:
        self._call_on_states("after_fork")

    def _call_on_states(self, method: str) -> None:
        for state in reversed(list(self.values())):
            if hasattr(state, method):
                getattr(state, method)()


runtime = Runtime()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=runtime.after_fork)


def has_asked(*options: str) -> bool:
    """Whether the script uses a name of ours. If not, its author cannot know to catch our errors.

    An option that the user has set counts as asking, for that option. docs/running.md lists what
    this decides.
    """
    variables = (f"SAFESTEP_{option.upper()}" for option in options)
    return runtime.has_asked or any(os.environ.get(name, "").strip() for name in variables)


def effective_policy(policy: Policy | None = None) -> Policy:
    """Return ``policy``, else that of ``patch_all()``, else the environment's."""
    if policy is not None and not isinstance(policy, Policy):
        raise PolicyError(f"safestep: policy={policy!r} is not valid. Pass a safestep.Policy.")
    return policy or runtime.policy or Policy()


def job_has_started() -> bool:
    return runtime.options is not None


def job_options() -> Policy:
    """A policy whose ``JOB_OPTIONS`` are those in force."""
    return runtime.options or Policy()


def log_dir_for(policy: Policy) -> str:
    """A guard has a folder of its own only if its policy names one."""
    return job_options_set_by(policy).get("log_dir") or job_options().log_dir
