import os

import pytest

from tests.slurm.cluster import Cluster


@pytest.fixture(scope="module")
def whole_cluster():
    with Cluster(6) as cluster:
        yield cluster


@pytest.fixture
def cluster(whole_cluster, monkeypatch):
    # Outside the cluster, a Slurm command with no config would look for a controller in DNS.
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    whole_cluster.repair()
    return whole_cluster
