"""Audits, on a host: keeps its own ranks' evidence, and repeats other hosts' products."""

import asyncio
import os
from collections.abc import Callable

from slurmft.agent.forker import Forker
from slurmft.agent.peers import Peers
from slurmft.agent.zygote import Fork
from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.system import packets
from slurmft.system.threads import in_thread


async def repeat(order: msg.Repeat, forker: Forker, peers: Peers, device: str) -> msg.Repeated:
    """Each rank's products go to the chip in the same place here, in a process of their own."""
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
                return local.Recomputed([], "", "the process that repeated them died")

    answers = await asyncio.gather(*(one(*pair) for pair in enumerate(order.ranks)))
    checksums = {rank: a.checksums for rank, a in zip(order.ranks, answers, strict=True)}
    error = next((answer.error for answer in answers if answer.error), "")
    return msg.Repeated(order.generation, order.host, order.step, answers[0].chip, checksums, error)


class Evidence:
    """Gathers what the ranks have recorded, and offers it to auditors."""

    def __init__(self, peers: Peers, count: int, report: Callable[[msg.Recorded], None]) -> None:
        self._peers = peers
        self._count = count
        self._report = report
        self._claims: dict[int, tuple[local.Claim, int | None]] = {}

    def add(self, generation: int, rank: int, claim: local.Claim, fd: int | None) -> None:
        if (old := self._claims.get(rank)) and old[1] is not None:
            os.close(old[1])
        self._claims[rank] = (claim, fd)
        claims = [claim for claim, _ in self._claims.values()]
        if len(claims) < self._count or len({claim.last for claim in claims}) > 1:
            return
        step = min(claim.step for claim in claims)
        files = {rank: fd for rank, (_, fd) in self._claims.items() if fd is not None}
        checksums = {rank: self._claims[rank][0].checksums for rank in files}
        chip = max(claim.chip for claim in claims)
        self._claims = {}
        self._peers.offer_evidence(SnapshotId(generation, step), files)
        self._report(msg.Recorded(generation, step, claim.last, chip, checksums))

    def close(self) -> None:
        for _, fd in self._claims.values():
            if fd is not None:
                os.close(fd)
        self._claims = {}
