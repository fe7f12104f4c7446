"""Several hosts' views of one folder, each a FUSE mount with caches and faults of its own."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import require, wait_for


class Host:
    def __init__(self, folder):
        self.path, self.control = folder / "mount", folder / "control"
        self.path.mkdir(parents=True)
        self.control.mkdir()

    @contextlib.contextmanager
    def evicted(self):
        (self.control / "evicted").touch()
        try:
            with pytest.raises(OSError, match="Input/output error"):
                os.listdir(self.path)
            yield
        finally:
            (self.control / "evicted").unlink()

    @contextlib.contextmanager
    def read_only(self):
        (self.control / "read-only").touch()
        try:
            with pytest.raises(OSError, match="Read-only file system"):
                (self.path / "probe").touch()
            yield
        finally:
            (self.control / "read-only").unlink()

    @contextlib.contextmanager
    def hung(self):
        self.daemon.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.daemon.send_signal(signal.SIGCONT)

    def skew_file_times(self, seconds):
        (self.control / "skew").write_text(str(seconds))


@pytest.fixture(scope="session")
def faultfs(tmp_path_factory):
    require(os.geteuid() == 0 and os.path.exists("/dev/fuse"), "root and /dev/fuse")
    require(Path("/usr/include/fuse3").exists(), "the Debian package libfuse3-dev")
    program, source = (
        tmp_path_factory.mktemp("bin") / "faultfs",
        Path(__file__).parent / "faultfs.c",
    )
    subprocess.run(["cc", "-I/usr/include/fuse3", source, "-lfuse3", "-o", program], check=True)
    return program


@pytest.fixture
def server(tmp_path):
    (tmp_path / "server").mkdir()
    return tmp_path / "server"


@pytest.fixture
def mount(server, tmp_path, faultfs):
    """Makes a host. With `bindfs`, it has a third party's cache of names and no other faults."""
    hosts = {}

    def make(bindfs=False, cache_attributes=False):
        host = Host(tmp_path / f"host{len(hosts)}")
        command = [faultfs, server, host.control]
        if cache_attributes:
            (host.control / "cache").touch()
        if bindfs:
            options = "negative_timeout=40,entry_timeout=0,attr_timeout=0"
            command = [require(shutil.which("bindfs"), "bindfs"), "-f", "-o", options, server]
        hosts[host] = host.daemon = subprocess.Popen([*command, host.path])
        wait_for(host.path.is_mount, "the mount")
        assert sorted(os.listdir(host.path)) == sorted(os.listdir(server))
        return host

    yield make
    for daemon in hosts.values():
        daemon.terminate()  # It unmounts as it ends.
        daemon.wait()
