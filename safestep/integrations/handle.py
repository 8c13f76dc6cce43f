"""An ``Adapter`` that passes the core's questions on to another object."""

from __future__ import annotations

from typing import Any

from safestep.comm.roll_call import RollCall
from safestep.comm.side_channel import side_channel
from safestep.comm.voters import Voters
from safestep.integrations import attach
from safestep.integrations.saving.patches import watch_saves
from safestep.policy import Policy
from safestep.step.guard import Adapter


class Handle(Adapter):
    def __init__(
        self, adapter: Any, policy: Policy | None = None, default_policy: Policy | None = None
    ) -> None:
        super().__init__(policy, default_policy)
        watch_saves()
        self.adapter = adapter
        for name in ("name", "runs_forward", "can_replay", "facts", "step_number", "on_step"):
            setattr(self, name, getattr(adapter, name))

    add_model = attach.add_model
    add_optimizer = attach.add_optimizer
    add_scheduler = attach.add_scheduler
    start = attach.start
    check_for_later_saves = attach.check_for_later_saves

    def roll_call(self, voters: Voters) -> Any:
        return _RollCall(side_channel(voters, self.models[0].device()))


class _RollCall(RollCall):
    count = RollCall.ask
