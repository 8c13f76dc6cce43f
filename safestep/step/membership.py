"""The entry points that share one guard, and whose word counts for what."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from safestep.comm.voters import Voters
from safestep.policy import Policy
from safestep.step.decision import Action
from safestep.step.history import History


class EntryPoint(Protocol):
    """What a guard needs from each entry point that has joined it."""

    # Whether only patch_all() asked for it, and no framework or call of the user's.
    is_implicit: bool
    # Whether a loss counts that reaches backward() without going through check().
    records_losses: bool
    chosen_policy: Policy | None

    @property
    def policy(self) -> Policy: ...

    def step_number(self) -> int | None: ...

    def start_voting(self, guard: Any, voters: Voters | None) -> None: ...

    def first_step_begins(self, guard: Any) -> None: ...

    def hear(self, guard: Any, action: Action) -> None: ...


@dataclass
class Membership:
    entry_point: EntryPoint
    history: History
    # None leaves it to each step: those who reduced its gradients together.
    voters: Voters | None


class Memberships(list[Membership]):
    """In the order of joining, with an implicit one first. The last one leads."""

    def join(self, new: Membership) -> None:
        self.leave(new.entry_point)
        self.insert(0 if new.entry_point.is_implicit else len(self), new)

    def leave(self, entry_point: EntryPoint) -> None:
        self[:] = [each for each in self if each.entry_point is not entry_point]

    def history_to_share(self, newcomer: EntryPoint) -> History | None:
        """A framework's run starts afresh, unless the user's own guard is counting already."""
        others = (each for each in self if each.entry_point is not newcomer)
        return next((each.history for each in others if not each.entry_point.is_implicit), None)

    def policy(self) -> Policy:
        for each in reversed(self):
            if each.entry_point.chosen_policy is not None:
                return each.entry_point.chosen_policy
        return self[-1].entry_point.policy

    def named_voters(self) -> Voters | None:
        for each in reversed(self):
            if each.voters is not None:
                return each.voters
        return None

    def record_losses(self) -> bool:
        return any(each.entry_point.records_losses for each in self)
