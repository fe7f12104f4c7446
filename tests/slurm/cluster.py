"""A real Slurm on one machine: a head and nodes, each with its own network, name, PIDs and mounts.

It needs root, and leaves the machine's own network, /etc and users alone. The only network is a
bridge inside the head's namespace, so nothing here has a route out.

The Slurm is the 24.11 that .ci/install-slurm unpacks. With TEST_SLURM=system it is the machine's.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.minio import ACCESS_KEY, BUCKET, SECRET_KEY, find_minio
from tests.support import REPO, require, wait_for

UID = 4242
SLURM = None if os.environ.get("TEST_SLURM") == "system" else (REPO / ".tools/slurm").resolve()
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
PATH = f"{SLURM}/bin:{PATH}" if SLURM else PATH
NAME_CACHE_SECONDS = 40
EPILOG_SECONDS = 5
EPILOG = f"""#!/bin/sh
export PATH=/usr/bin:/bin
for pid in $(grep -lzx "SLURM_JOB_ID=$SLURM_JOB_ID" /proc/[0-9]*/environ | cut -d/ -f3); do
  [ "$(stat -c %u /proc/$pid)" = {UID} ] && kill -KILL $pid
done
sleep {EPILOG_SECONDS}
"""
CONF = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={root}/munge/socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool/%n
SlurmctldPidFile={root}/state/pid
SlurmdPidFile={root}/spool/%n.pid
SlurmctldLogFile={root}/log/slurmctld.log
SlurmdLogFile={root}/log/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SlurmdTimeout=20
MessageTimeout=6
KillWait=15
ReturnToService=2
SchedulerParameters=sched_interval=1,bf_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
TopologyPlugin=topology/{topology}
GresTypes=gpu
SuspendProgram=/bin/true
ResumeProgram=/bin/true
NodeName=n[1-{count}] CPUs=2 RealMemory=1000 Gres=gpu:h100:2
NodeName=fake[1-2100] CPUs=96 RealMemory=2000000 Gres=gpu:8 State=CLOUD
PartitionName=main Nodes=n[1-{count}] Default=YES PriorityTier=1
PartitionName=grace Nodes=n[1-{count}] PriorityTier=1 PreemptMode=CANCEL GraceTime=60
PartitionName=urgent Nodes=n[1-{count}] PriorityTier=2
PartitionName=fake Nodes=fake[1-2100] SuspendTime=3600
"""


class Cluster:
    """Owns the hosts' namespaces, and a folder with their files.

    Every host sees `home` as it is. Each sees `shared` as over NFS: it remembers for 40 s that a
    name was missing. The tests themselves see both as the file server would.
    """

    def __init__(self, count, large_site=False):
        require(os.geteuid() == 0, "root, to make a Slurm cluster of namespaces")
        require(not SLURM or (SLURM / "installed").exists(), "Slurm, from .ci/install-slurm")
        for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "bindfs"):
            require(shutil.which(program, path=PATH), program)
        self.nodes = [f"n{index}" for index in range(1, count + 1)]
        self.root = Path(tempfile.mkdtemp(prefix="slurm"))  # short, for its Unix sockets
        self.home, self.shared = self.root / "home", self.root / "shared"
        self._large_site = large_site
        self._inits = {}
        self._environment = {"SLURM_CONF": str(self.root / "slurm.conf"), "SLURM_TIME_FORMAT": "%s"}

    def __enter__(self):
        with contextlib.ExitStack() as failing:
            failing.callback(self.__exit__)
            self._write_files()
            self._start_host("head")
            self._shell("head", "ip link add br0 address 02:77:00:00:01:00 type bridge")
            self._shell("head", "ip addr add 10.77.0.1/24 dev br0; ip link set br0 up")
            munge = {name: self.root / "munge" / name for name in ("key", "pid", "log", "seed")}
            files = " ".join(f"--{name}-file={path}" for name, path in munge.items())
            self._shell("head", f"munged --force --socket={self.root}/munge/socket {files}")
            self._shell("head", "slurmctld -c")
            self.repair()
            failing.pop_all()
        return self

    def __exit__(self, *_):
        for host in list(self._inits):
            self._end_host(host)
        if not os.environ.get("KEEP_SLURM_LOGS"):
            shutil.rmtree(self.root)

    def admin(self, *command):
        return self._enter("head", command, check=True).stdout

    def user(self, *command, check=True):
        """Runs a command on the login node, as a user with no privileges."""
        become = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        return self._enter("head", [*become, *command], check=check)

    def on_login_network(self):
        """The words before a command that is to reach the login node's loopback."""
        return f"nsenter -n -t {self._inits['head'][1]}"

    def power_off(self, node):
        """The link goes first, so that others hear nothing at all."""
        self.set_link(node, "down")
        self._end_host(node)

    def set_link(self, node, state):
        self.admin("ip", "link", "set", f"to-{node}", state)

    def kill(self, host, pid, name="KILL"):
        """`pid` is as that host knows it."""
        self._shell(host, f"kill -{name} {pid}")

    def user_processes(self, host):
        """Each one's command line, by its pid on that host."""
        found = {}
        for process in Path(f"/proc/{self._inits[host][1]}/root/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if process.stat().st_uid == UID and (line := (process / "cmdline").read_text()):
                    found[int(process.name)] = line.replace("\0", " ")
        return found

    def environment(self, host, pid):
        text = Path(f"/proc/{self._inits[host][1]}/root/proc/{pid}/environ").read_text()
        return dict(line.split("=", 1) for line in text.split("\0") if line)

    def start_minio(self):
        """Starts MinIO on the head, where only the cluster reaches it. Returns a bucket's URI."""
        program = Path(require(find_minio(), "minio, from conda-forge's minio-server")).resolve()
        folder, address = self.root / "minio", "10.77.0.1:9000"
        (folder / "data" / BUCKET).mkdir(parents=True)
        settings = f"MINIO_ROOT_USER={ACCESS_KEY} MINIO_ROOT_PASSWORD={SECRET_KEY} HOME={folder}"
        quiet = "MINIO_BROWSER=off MINIO_UPDATE=off MINIO_CI_CD=on"
        self._shell(
            "head", f"{settings} {quiet} {program} server --address={address} {folder}/data &"
        )
        self._environment["AWS_ENDPOINT_URL"] = endpoint = f"http://{address}"
        ask = f"import urllib.request as r; r.urlopen('{endpoint}/minio/health/cluster')"
        ready = lambda: self.user("python", "-c", ask, check=False).returncode == 0  # noqa: E731
        wait_for(ready, "MinIO to start", pause_seconds=0.3)
        return f"s3://{BUCKET}"

    def repair(self):
        """Ends every job, and brings every node back into service."""
        self.admin("scancel", "--user=tester")
        for node in self.nodes:
            if node in self._inits:
                self.set_link(node, "up")
            else:
                self.boot(node)

        def all_idle():
            states = self.admin("sinfo", "-hN", "-pmain", "-o%N %T").splitlines()
            for node, state in map(str.split, states):
                if state.startswith(("down", "drain")):
                    resume = ["scontrol", "update", f"NodeName={node}", "State=RESUME"]
                    self._enter("head", resume, check=False)
            return all(line.endswith(" idle") for line in states)

        wait_for(all_idle, "every node to be idle", pause_seconds=0.3)

    def _write_files(self):
        root, numbers = self.root, range(1, len(self.nodes) + 1)
        root.chmod(0o755)
        for name in ("etc", "log", "spool", "state", "munge", "home", "shared"):
            (root / name).mkdir()
        for folder in (self.home, self.shared):
            os.chown(folder, UID, UID)
        hosts = "".join(f"10.77.0.{10 + number} n{number}\n" for number in numbers)
        # Odd and even nodes are on different switches, so that placement has work to do.
        leaves = [f"SwitchName=s{i} Nodes={','.join(self.nodes[i::2])}\n" for i in (0, 1)]
        blocks = [f"BlockName=b{n} Nodes=n[{n}-{n + 1}]\n" for n in numbers[::2]]
        topology = "block" if self._large_site and SLURM else "tree"
        files = {
            "etc/hosts": f"127.0.0.1 localhost\n10.77.0.1 head\n{hosts}",
            "etc/passwd": f"root:x:0:0::/:/bin/sh\ntester:x:{UID}:{UID}::{self.home}:/bin/sh\n",
            "etc/group": f"root:x:0:\ntester:x:{UID}:\n",
            "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "slurm.conf": CONF.format(root=root, count=len(self.nodes), topology=topology),
            "topology.conf": "".join(leaves)
            + "SwitchName=s2 Nodes=fake[1-2100]\nSwitchName=top Switches=s[0-2]\n",
            "gres.conf": f"Name=gpu Type=h100 File={root}/gpu[0-1]\n",
            "epilog": EPILOG,
            "munge/key": secrets.token_hex(64),
        }
        for index in (0, 1):  # Slurm counts a GPU only if it has a device file.
            os.mknod(root / f"gpu{index}", stat.S_IFCHR, os.stat("/dev/null").st_rdev)
        if SLURM:
            files["slurm.conf"] += f"PluginDir={SLURM}/plugins\n"
            files["cgroup.conf"] = "CgroupPlugin=disabled\n"
        if self._large_site:
            files["slurm.conf"] += f"PrivateData=nodes\nEpilog={root}/epilog\n"
        if topology == "block":
            files["topology.conf"] = "".join(blocks) + f"BlockSizes=2,{len(self.nodes)}\n"
        for name, text in files.items():
            (root / name).write_text(text)
        (root / "epilog").chmod(0o755)
        (root / "munge/key").chmod(0o600)

    def _start_host(self, host):
        setup = [
            "read -r pid _ </proc/self/stat",  # as the machine knows it, before /proc is replaced
            "mount -t proc proc /proc",
            "mount -t tmpfs -o mode=1777 shm /dev/shm",
            *(f"mount --bind {file} /etc/{file.name}" for file in (self.root / "etc").iterdir()),
            *_expose([Path(sys.base_prefix), Path(sys.prefix), REPO]),
            f"bindfs -o negative_timeout={NAME_CACHE_SECONDS},entry_timeout=0,attr_timeout=0 "
            f"{self.shared} {self.shared} >&2",
            f"hostname {host}",
            "ip link set lo up",
            "echo $pid",
            "read -r _",  # reaps orphans meanwhile, and ends the host if the tests are killed
        ]
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child"]
        init = subprocess.Popen(
            [*unshare, "bash", "-ec", "\n".join(setup)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PATH": PATH},
        )
        self._inits[host] = (init, int(require(init.stdout.readline(), "to make namespaces")))

    def _end_host(self, host):
        init, pid = self._inits.pop(host)
        os.kill(pid, signal.SIGKILL)
        init.communicate()

    def boot(self, node):
        number = int(node[1:])
        self._start_host(node)
        self._enter("head", ["ip", "link", "del", f"to-{node}"], check=False)
        pair = f"to-{node} type veth peer name eth0 address 02:77:00:00:00:{number:02x}"
        subprocess.run(
            f"nsenter -n -t {self._inits['head'][1]} ip link add {pair} "
            f"netns {self._inits[node][1]}".split(),
            env={"PATH": PATH},
            check=True,
        )
        self._shell("head", f"ip link set to-{node} master br0 up")
        (self.root / "spool" / node).mkdir(exist_ok=True)
        self._shell(node, f"ip addr add 10.77.0.{10 + number}/24 dev eth0; ip link set eth0 up")
        self._shell(node, f"slurmd -b -d {shutil.which('slurmstepd', path=PATH)}")

    def _shell(self, host, script):
        log = self.root / "log" / "setup.log"
        self._enter(host, ["sh", "-ec", f"exec </dev/null >>{log} 2>&1; {script}"], check=True)

    def _enter(self, host, command, check):
        env = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        env |= {"PATH": PATH, "HOME": str(self.home), "USER": "tester", "PYTHONPATH": str(REPO)}
        enter = ["nsenter", "-n", "-m", "-u", "-p", "-t", self._inits[host][1], f"--wd={self.home}"]
        done = subprocess.run(
            [str(word) for word in (*enter, *command)],
            env=env | self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert not check or done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done


def _expose(paths):
    """Commands that let any user reach these paths, though a parent of theirs may be private."""
    hidden = {}
    for path in paths:
        closed = [parent for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH]
        if closed:
            hidden[path] = closed[-1]
    quote = lambda path: shlex.quote(str(path))  # noqa: E731
    for index, path in enumerate(hidden):
        yield f"mkdir /dev/shm/{index}; mount --bind {quote(path)} /dev/shm/{index}"
    for parent in set(hidden.values()):
        yield f"mount -t tmpfs -o mode=755 cover {quote(parent)}"
    for index, path in enumerate(hidden):
        yield f"mkdir -p {quote(path)}; mount --bind /dev/shm/{index} {quote(path)}"
