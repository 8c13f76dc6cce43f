"""The batch scripts in examples/, submitted as they are to a real Slurm."""

import shutil

import pytest

from tests.cluster import slurm_script
from tests.harness import run_ranks
from tests.harness.hosts import Cluster, wait_until
from tests.harness.launchers import ROOT
from tests.harness.slurm import Slurm

pytestmark = pytest.mark.cluster


class Training:
    """One user's job, over all of its starts."""

    def __init__(self, slurm, framework, folder):
        self.slurm, self.framework, self.folder = slurm, framework, folder
        shutil.copy(slurm_script.__file__, folder / "train.py")
        (folder / "steps").touch()

    def submit(self, minutes):
        size = ("--nodes=2", "--ntasks-per-node=1", f"--time={minutes}", "--output=output")
        script = ROOT / "examples" / f"{self.framework}.sbatch"
        self.id = self.slurm.submit(*size, script, "train.py", self.framework, cwd=self.folder)

    def steps(self):
        return list(map(int, (self.folder / "steps").read_text().split()))

    def wait_for_steps(self):
        goal = len(self.steps()) + 5
        wait_until(lambda: len(self.steps()) >= goal, "five more steps")

    def wait_for_requeue(self, restarts):
        assert self.slurm.wait_for(self.id, "PENDING")["Restarts"] == str(restarts)
        self.slurm.run("scontrol", "update", f"JobId={self.id}", "TimeLimit=30")
        wait_until(lambda: self.slurm.start_again_now(self.id), "the job to start again")
        self.wait_for_steps()


def go_through_each_event(training, cluster, slurm, dying_node):
    training.submit(minutes=2)
    training.wait_for_steps()
    training.wait_for_requeue(1)  # at the time limit

    slurm.submit("--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true")
    training.wait_for_requeue(2)

    names = slurm.run("scontrol", "show", "hostnames", slurm.job(training.id)["NodeList"]).split()
    next(node for node in cluster.nodes if node.name == names[dying_node]).lose_power()
    training.wait_for_requeue(3)

    slurm.run("scancel", training.id)
    assert slurm.wait_for(training.id, "CANCELLED", "PENDING")["JobState"] == "CANCELLED"
    wait_until(lambda: not slurm.run("squeue", "--noheader"), "an empty queue")

    (training.folder / "hurry").touch()
    training.submit(minutes=30)
    assert slurm.wait_for(training.id, "COMPLETED", "FAILED")["ExitCode"] == "0:0"


# The first node runs the batch script, and serves the store.
@pytest.mark.parametrize(("framework", "dying_node"), [("trainer", 1), ("lightning", 0)])
def test_a_time_limit_a_preemption_and_a_dead_node_requeue_and_scancel_ends_the_job(
    framework, dying_node, tmp_path
):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    for folder in (broken, unbroken):
        folder.mkdir()
    with Cluster(nodes=3) as cluster:
        slurm = Slurm(cluster)
        training = Training(slurm, framework, broken)
        try:
            go_through_each_event(training, cluster, slurm, dying_node)
        finally:
            print(slurm.job(training.id), (broken / "output").read_text())

    assert (broken / "output").read_text().count("safestep: resuming after step") == 4
    # Only the step in which the node died may be done twice.
    assert sorted(set(training.steps())) == list(range(1, slurm_script.STEPS + 1))
    assert len(training.steps()) <= slurm_script.STEPS + 1
    (unbroken / "hurry").touch()
    run_ranks(slurm_script.main, framework, backend=None, cwd=unbroken)
    assert (broken / "weights").read_text() == (unbroken / "weights").read_text()
