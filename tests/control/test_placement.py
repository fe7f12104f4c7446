import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmft.config.schema import Cluster
from slurmft.control.hosts.placement import Allocation, Ring, arrange


def choose_peers(active, spares, allocation, copies):
    ring = Ring(active, spares, allocation, copies)
    peers = {host: ring.peers_of(host) for host in active}
    for host in (*active, *spares):
        assert sorted(ring.mirrored_by(host)) == sorted(h for h in active if host in peers[h])
    assert ring.mirrors() == {peer for some in peers.values() for peer in some}
    return peers


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(0, 3))
def test_peers_are_distinct_evenly_loaded_and_in_other_domains_where_possible(racks, replicas):
    hosts = [f"rack{rack}-n{index}" for index, rack in enumerate(racks)]
    domains = arrange(hosts, Cluster(domain_pattern=r"rack\d+"), {}, last=hosts[0])
    peers = choose_peers(hosts, [], Allocation(domains=domains), replicas)
    count = min(replicas, len(hosts) - 1)
    assert all(len({host, *peers[host]}) == count + 1 for host in hosts)
    assert set(Counter(peer for found in peers.values() for peer in found).values()) <= {count}
    if max(Counter(racks).values()) * (count + 1) <= len(hosts):
        for host in hosts:
            assert len({domains[other] for other in (host, *peers[host])}) == count + 1


def test_consecutive_hosts_can_share_a_domain():
    hosts = list("abcd")
    allocation = Allocation(domains=arrange(hosts, Cluster(hosts_per_domain=2), {}))
    peers = choose_peers(hosts, [], allocation, 1)
    assert peers == {"a": ["c"], "b": ["d"], "c": ["a"], "d": ["b"]}


def test_spares_mirror_the_hosts_of_a_small_run_and_are_not_mirrored():
    allocation = Allocation(domains=arrange("abcd", Cluster(), {}))
    assert choose_peers(["b"], ["a", "c", "d"], allocation, 2) == {"b": ["c", "a"]}


def test_hosts_of_one_switch_sit_together_and_the_batch_host_last():
    switches = {"a": "s0", "c": "s0", "e": "s0", "b": "s1", "d": "s1"}
    domains = arrange("abcde", Cluster(), switches, last="a")
    assert list(domains.items()) == [(host, switches[host]) for host in "cebda"]


@pytest.mark.parametrize("seed", range(5))
def test_whichever_hosts_are_idle_a_peer_is_in_another_slurm_step(seed):
    idle = set(random.Random(seed).sample(range(2100), 52))
    hosts = [f"n{index}" for index in range(2100)]
    allocation = Allocation(domains=arrange(hosts, Cluster(), {}), hosts_per_srun=66)
    active = [host for index, host in enumerate(hosts) if index not in idle]
    ring = Ring(active, [], allocation, 1)
    for host in active:
        (peer,) = ring.peers_of(host)
        assert allocation.positions[host] // 66 != allocation.positions[peer] // 66
