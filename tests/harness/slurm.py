"""Debian's Slurm on a test cluster: the controller on `head`, and slurmd on each node."""

import os
import subprocess

from tests.harness.hosts import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")

# No cgroups, accounting or mail. A job in `urgent` preempts one in `normal`, which is requeued.
_CONFIG = """
ClusterName=safestep
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={disk}/munge
StateSaveLocation={disk}/controller
SlurmdSpoolDir={disk}/spool
SlurmctldPidFile={disk}/slurmctld.pid
SlurmdPidFile={disk}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdTimeout={node_timeout_s}
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-{nodes}] CPUs=2
PartitionName=normal Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    """Its daemons end with the cluster. Slurm gives a node up after `node_timeout_s` of silence."""

    def __init__(self, cluster, node_timeout_s=30):
        self._cluster, folder, disk = cluster, cluster.folder, cluster.disk
        config = _CONFIG.format(disk=disk, nodes=len(cluster.nodes), node_timeout_s=node_timeout_s)
        (folder / "slurm.conf").write_text(config)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # slurmd loads one anyway
        self._variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        key = folder / "munge.key"
        key.touch(mode=0o600)
        key.write_bytes(os.urandom(64))
        files = (f"--{each}-file={disk}/munge.{each}" for each in ("log", "pid", "seed"))
        munged = ["munged", "--force", f"--key-file={key}", f"--socket={disk}/munge", *files]
        self._daemons = []
        for host in (cluster.head, *cluster.nodes):
            host.run(*munged)
            daemon = "slurmctld" if host is cluster.head else "slurmd"
            with open(host.folder / f"{daemon}.log", "w") as log:
                self._daemons.append(host.start(daemon, "-D", env=self._variables, stdout=log))
        wait_until(self._are_all_idle, "the nodes to register", 60)

    def run(self, *words, cwd=None, env=None):
        """Run one of Slurm's commands on `head`, and return what it prints."""
        options = {"cwd": cwd, "env": {**self._variables, **(env or {})}}
        return self._cluster.head.run(*words, **options).strip()

    def submit(self, *words, **options):
        """Returns the job's id."""
        return self.run("sbatch", "--parsable", *words, **options).splitlines()[-1]

    def job(self, job_id):
        """What `scontrol show job` says, such as JobState, Restarts, NodeList and ExitCode."""
        words = self.run("scontrol", "--oneliner", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_for(self, job_id, *states, deadline_s=240):
        def state():
            job = self.job(job_id)
            return job["JobState"] in states and job

        return wait_until(state, f"job {job_id} to be {' or '.join(states)}", deadline_s)

    def start_again_now(self, job_id):
        """Slurm holds a requeued job back for two minutes. Returns whether it has started."""
        job = self.job(job_id)
        if job["Reason"] == "BeginTime":
            words = ("scontrol", "update", f"JobId={job_id}", "StartTime=now")
            self._cluster.head.start(*words, env=self._variables).communicate(timeout=60)
        return job["JobState"] == "RUNNING"

    def _are_all_idle(self):
        listing = ("sinfo", "--noheader", "--Node", "--partition=normal", "--format=%t")
        process = self._cluster.head.start(*listing, env=self._variables, stderr=subprocess.DEVNULL)
        return process.communicate(timeout=60)[0].split() == ["idle"] * len(self._cluster.nodes)
