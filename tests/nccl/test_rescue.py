"""A survivor's save under NCCL, where its training thread and its stream wait for ever."""

import pytest
import torch
from safetensors.torch import load_file

from tests.contract.runs import digest
from tests.recovery import test_rescue as on_any_device
from tests.recovery.rescue_jobs import Mishap, rescues, run

pytestmark = pytest.mark.nccl


def weights_in(path):
    if path.is_dir():
        return load_file(path / "model.safetensors")
    state = torch.load(path, map_location=lambda storage, _: storage, weights_only=False)
    return {name.removeprefix("toy."): each for name, each in state["state_dict"].items()}


@pytest.mark.parametrize(
    ("front", "what"), [("trainer", "kill"), ("lightning", "kill"), ("trainer", "deadlock")]
)
def test_a_survivor_saves_while_its_training_thread_is_blocked(tmp_path, front, what):
    job = run(tmp_path / "broken", f"{front}-ddp", Mishap(3, what=what))
    assert job.exit_codes[0] == 1, job.output
    # Lightning meets the death in a roll call, which is on gloo and raises.
    assert ("Ending the job." in job.output) or front == "lightning"
    (save,) = [each for each in rescues(tmp_path / "broken") if each["cause"] == "saved"]
    assert save["step"] == 2
    (writer,) = save["ranks"]
    # The schedule does not depend on the run's length.
    expected = run(tmp_path / "short", f"{front}-ddp", max_steps=2).results[writer]
    saved = weights_in(tmp_path / "broken" / save["checkpoint"])
    assert "norm.running_mean" in saved
    assert {name: digest(each) for name, each in saved.items()}.items() <= expected.items()


def test_under_trainers_fsdp2_all_ranks_save_before_we_stop_the_job(tmp_path):
    on_any_device.test_before_we_stop_a_job_all_ranks_save_the_last_good_state(
        tmp_path, "trainer-fsdp2", "bad_index"
    )
