"""The norm of this replica's own gradient, taken just before it is averaged with the others'."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from slurmft.torch_private import optional
from slurmft.worker.blocks import Undo
from slurmft.worker.guards.checksum import digest
from slurmft.worker.guards.replicas import Ranks, Replicated, Sharded, is_plain, local
from slurmft.worker.guards.switch import Switch


class Norms:
    """Owns the hooks that take the norms, and the norms of the current step.

    Where gradients are reduced several times in a step, their squared norms are added up.
    """

    def __init__(self, sharded: list[Sharded], replicated: list[Replicated]) -> None:
        # Experts may be averaged among fewer ranks than the rest. One norm has one set of peers.
        sets = [*(part.peers for part in sharded), *(whole.replicas for whole in replicated)]
        peers = max(sets, key=len, default=())
        self._key = digest("norm", peers)
        self._norms: list[Tensor] | None = None
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None
        self._undo: list[Undo] = []
        self._switch = Switch("the check of gradient norms")
        if len(peers) > 1:
            with self._switch:
                self._hook(sharded, replicated, peers)

    def _hook(self, sharded: list[Sharded], replicated: list[Replicated], peers: Ranks) -> None:
        for group in (part.group for part in sharded if part.peers == peers):
            self._undo.append(group.before_reduction(partial(self._before_fsdp, group)))
        for ddp, parameters, replicas in replicated:
            # Under DDP's Python reducer, the hooks would be compiled.
            if replicas == peers and not optional.ddp_reduces_in_python(ddp):
                hook = partial(self._before_ddp, ddp)
                self._undo += [
                    p.register_post_accumulate_grad_hook(hook).remove for p in parameters
                ]

    def begin_step(self) -> None:
        if not self._switch.on:
            self.close()
        self._norms = []

    def end_step(self) -> tuple[int, float] | None:
        """Returns (key, norm). On a GPU it is the previous step's, so that no rank has to wait."""
        norms, self._norms = self._norms, None
        earlier, self._in_flight = self._in_flight, None
        if norms and self._switch.on:  # With the guard off, some gradients are missing.
            total = torch.stack([norm.to(norms[0].device) for norm in norms]).double().norm()
            if not total.is_cuda:
                return self._key, total.item()
            copy, copied = total.to("cpu", non_blocking=True), torch.cuda.Event()
            copied.record(torch.cuda.current_stream(total.device))
            self._in_flight = copy, copied
        return (self._key, earlier[0].item()) if earlier and earlier[1].query() else None

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _before_fsdp(self, group: optional.FsdpGroup) -> None:
        with self._switch:
            self._add(group.unreduced_gradients())

    def _before_ddp(self, ddp: Any, parameter: Tensor) -> None:
        with self._switch:
            if optional.ddp_will_reduce(ddp):
                self._add([parameter.grad])

    @torch.no_grad()
    def _add(self, gradients: list[Tensor | None]) -> None:
        tensors = [local(gradient) for gradient in gradients if gradient is not None]
        tensors = [t for t in tensors if is_plain(t) and t.is_floating_point()]
        if self._norms is None or not tensors:
            return
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return
        wide = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
        self._norms += optional.foreach_norm(tensors, 2, dtype=wide)
