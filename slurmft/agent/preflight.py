"""A host's checks of itself, before it is given ranks and now and then while it is a spare."""

import asyncio
import resource
import tempfile
from collections.abc import Sequence

from slurmft.agent.forker import Forker
from slurmft.agent.peers import Peers
from slurmft.agent.probes import check_host_memory, check_store
from slurmft.agent.zygote import Fork
from slurmft.config import Config
from slurmft.health.findings import Action, Finding
from slurmft.history.rundir import Launch, RunDir
from slurmft.protocol.messages import Address
from slurmft.protocol.pins import slots_per_rank
from slurmft.system import packets
from slurmft.system.threads import in_thread


async def preflight(
    run: RunDir,
    config: Config,
    launch: Launch,
    forker: Forker,
    peers: Peers,
    others: Sequence[Address],
) -> list[Finding]:
    uri = run.checkpoint_uri(config.checkpoint.uri)
    store = in_thread(check_store, uri, 10.0)
    await forker.ready.wait()
    # Hosts that share a machine cannot tell which of its GPUs will be theirs.
    shared = launch.one_machine and (
        config.cluster.spares or config.parallel.world_size > config.cluster.ranks_per_host
    )
    found = await _check_chips(
        forker, config.cluster.ranks_per_host, "cpu" if shared else config.train.device
    )
    reached = await asyncio.gather(*map(peers.can_reach, others))
    if not all(reached):
        # One unreachable peer may itself be down. If two are, while the controller hears this host,
        # blame this host.
        action: Action = "drain" if len(others) > 1 and not any(reached) else "note"
        missed = ", ".join(other.ip for other, ok in zip(others, reached, strict=True) if not ok)
        found.append(Finding("preflight", action, "other hosts cannot be reached", missed))
    memory = None if launch.script else check_host_memory(config, slots_per_rank(config))
    return [*found, *filter(None, [await store, memory, check_open_files(config)])]


def check_open_files(config: Config) -> Finding | None:
    """Checks that this host could hold the rendezvous. All share the limit, so none is drained."""
    needed, (_, limit) = config.parallel.world_size + 64, resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed <= limit:
        return None
    summary = f"the rendezvous needs {needed:,} open files, and may have {limit:,}"
    return Finding("preflight", "note", summary, "raise the hard limit (`ulimit -Hn`) of job steps")


async def _check_chips(forker: Forker, count: int, device: str) -> list[Finding]:
    forker.on_forked = forker.on_exited = lambda *_: None
    with tempfile.TemporaryDirectory(prefix="slurmft-") as folder:
        answers = []
        for rank in range(count):
            ours, theirs = packets.pair()
            arguments = [str(count), f"{folder}/rendezvous", device]
            forker.fork(Fork("preflight", rank, 0, arguments, {}, ""), theirs)
            answers.append(in_thread(_answer, packets.Packets(ours, list[Finding])))
        found = await asyncio.gather(*answers)
    await forker.kill_all()
    return list(dict.fromkeys(finding for findings in found for finding in findings))


def _answer(child: packets.Packets[list[Finding]]) -> list[Finding]:
    with child.socket:
        try:
            return child.receive()[0]
        except EOFError:
            return [Finding("preflight", "note", "a check of the chips died: see the agent's log")]
