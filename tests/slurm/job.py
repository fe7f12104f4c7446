"""One run as a Slurm job, driven from the login node as its user would."""

import json
import os
import tempfile
from pathlib import Path

from slurmft.system.scheduler import fields
from tests.e2e.harness import SCRIPTS, RunView
from tests.runs import TWO_RANKS
from tests.slurm.cluster import UID
from tests.support import REPO, wait_for

SMALL = (*TWO_RANKS, "cluster.spares=1", "health.host_silence_seconds=6")


class Job(RunView):
    def __init__(self, cluster, hold=(), nfs=False):
        """With `nfs`, the run directory is behind each host's cache of names."""
        self.cluster = cluster
        self.folder = Path(tempfile.mkdtemp(dir=cluster.home))
        os.chown(self.folder, UID, UID)
        super().__init__(cluster.shared / self.folder.name if nfs else self.folder / "my run")
        for step in hold:
            (self.folder / f"hold-{step}").touch()

    def loop(self, *overrides):
        """Arguments for two ranks of the steerable script."""
        script = ["--", SCRIPTS / "loop.py", self.folder]
        return ["demo", f"run.dir={self.path}", *SMALL, *overrides, *script]

    def sbatch(self, flags, arguments, script="train_400b.sh"):
        """`script` is one of the project's, or a path. Its own --gres is cancelled."""
        flags = ["--parsable", "--gres=none", f"--output={self.folder}/job.out", *flags.split()]
        done = self.cluster.user("sbatch", *flags, REPO / "sbatch" / script, *arguments)
        self.id = done.stdout.strip()
        return self

    def submit(self, arguments):
        self.id = self.slurmft("submit", *arguments).splitlines()[-1]
        return self

    def slurmft(self, *arguments):
        return self.cluster.user("python", "-m", "slurmft", *arguments).stdout

    def status_by_id(self):
        done = self.cluster.user("python", "-m", "slurmft.status", self.id, "--json")
        return json.loads(done.stdout)

    def show(self):
        return fields(self.cluster.admin("scontrol", "show", "job", self.id))

    def nodes(self):
        return set(
            self.cluster.admin("scontrol", "show", "hostnames", self.show()["NodeList"]).split()
        )

    def release(self, step):
        (self.folder / f"hold-{step}").unlink()

    def is_alive(self):
        return self.show()["JobState"] in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")

    def output(self):
        logs = [*self.folder.glob("job.out"), *self.path.glob("jobs/*.out")]
        logs += sorted(self.path.glob("logs/[ad]*.log"))
        logs.append(self.cluster.root / "log/slurmctld.log")
        text = "".join(f"--- {log.name}\n{log.read_text()[-6000:]}" for log in logs)
        return f"{text}--- the job\n{self.show()}"

    def finish(self, job_state="COMPLETED"):
        try:
            wait_for(lambda: not self.is_alive(), "the job to end", 200, pause_seconds=0.3)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output()}") from None
        assert self.show()["JobState"] == job_state, self.output()
        return self

    def assert_same_training(self, unbroken):
        assert self.status()["state"] == "completed", self.output()
        assert (self.history(), self.digest()) == (unbroken.history(), unbroken.digest())

    def assert_agents_have_whole_nodes(self):
        """Whatever the job's tasks were to get, an agent gets both CPUs and both GPUs."""
        for rank in (0, 1):
            host = self.host_of(rank)
            env = self.cluster.environment(host["id"], host["pid"])
            assert (env["SLURM_CPUS_ON_NODE"], env["CUDA_VISIBLE_DEVICES"]) == ("2", "0,1")
        return env

    def kinds(self):
        return [incident["kind"] for incident in self.status()["incidents"]]
