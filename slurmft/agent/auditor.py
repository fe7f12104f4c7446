"""Repeats another host's matrix products on this host's chips, for an audit."""

import asyncio

from slurmft.agent.forker import Forker
from slurmft.agent.peers import Peers
from slurmft.agent.zygote import Fork
from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.system import packets
from slurmft.system.threads import in_thread


async def repeat(order: msg.Repeat, forker: Forker, peers: Peers, device: str) -> msg.Repeated:
    """Each rank's products run on the chip with the same local rank, in a new process."""
    id = SnapshotId(order.generation, order.step)

    async def one(local_rank: int, rank: int) -> local.Recomputed:
        try:
            slot = await peers.fetch_evidence(order.source, id, rank)
        except OSError as error:
            return local.Recomputed([], "", f"cannot fetch the evidence: {error!r}")
        ours, theirs = packets.pair()
        with ours:
            child = packets.Packets[local.Recomputed](ours, local.Recomputed)
            child.send(None, slot.fd)
            slot.close()
            await forker.ready.wait()
            forker.fork(
                Fork("audit", forker.new_key(), 0, [str(local_rank), device], {}, ""), theirs
            )
            try:
                return (await in_thread(child.receive))[0]
            except EOFError:
                return local.Recomputed([], "", "the process that repeated the products died")

    answers = await asyncio.gather(*(one(*pair) for pair in enumerate(order.ranks)))
    checksums = {rank: a.checksums for rank, a in zip(order.ranks, answers, strict=True)}
    error = next((answer.error for answer in answers if answer.error), "")
    return msg.Repeated(order.generation, order.host, order.step, answers[0].chip, checksums, error)
