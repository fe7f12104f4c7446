"""A worker's connection to its agent, served by threads so that a busy loop never misses an order.

Stopping needs no collective. On Pause each rank names the last step that it has begun, and waits
before beginning another; the controller answers with the highest, which every rank can reach.
If the last step is to be audited, each names the next instead, which none has begun.
"""

import os
import queue
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.system.packets import Packets
from slurmft.worker.guards import introspection


class Link:
    """Owns the socket, the threads that serve it, and the orders that wait for the loop."""

    def __init__(self, packets: Packets[msg.ToWorker], generation: int) -> None:
        self.send = packets.send
        self.generation = generation
        self.sources: queue.SimpleQueue[tuple[local.Source | msg.RewindRefused, int | None]] = (
            queue.SimpleQueue()
        )
        self.grants: queue.SimpleQueue[tuple[local.Grant, int]] = queue.SimpleQueue()
        self.cadence: msg.Cadence | None = None
        self.audit_step: int | None = None
        self.stop_at: int | None = None
        self.in_use = False  # whether the script has entered a Worker
        self.phase = "start-up"
        self.rank = int(os.environ["RANK"])
        self._inherited_handler = signal.getsignal(signal.SIGTERM)
        self._drills: list[str] = []
        self._packets = packets
        self._gate = threading.Condition()
        self._begun = 0
        self._paused = False

    def start(self) -> None:
        for work in (self._listen, self._watch_rendezvous):
            threading.Thread(target=work, name=f"slurmft{work.__name__}", daemon=True).start()

    def take_drills(self) -> list[str]:
        return [self._drills.pop() for _ in range(len(self._drills))]

    def may_begin(self, step: int) -> bool:
        """Waits out a pause. Returns False if the run stops before this step."""
        with self._gate:
            self._gate.wait_for(lambda: not self._paused)
            if self.stop_at is not None and step > self.stop_at:
                return False
            self._begun = step
            return True

    def _listen(self) -> None:
        while True:
            try:
                order, fd = self._packets.receive()
            except EOFError:
                os._exit(1)  # The agent is gone, so this process can save nothing more.
            match order:
                case local.Source() | msg.RewindRefused():
                    self.sources.put((order, fd))
                case local.Grant() if fd is not None:
                    self.grants.put((order, fd))
                case local.Describe():
                    threading.Thread(target=self._describe, args=[order], daemon=True).start()
                case local.Terminate():
                    self._terminate()
                case msg.Drill() if order.rank == self.rank:
                    self._drills.append(order.fault)
                case msg.Record():
                    self.audit_step = order.step
                case msg.Cadence():
                    self.cadence = order
                case msg.Pause():
                    with self._gate:
                        self._paused = True
                        step = self._begun and self._begun + order.audit
                        self.send(msg.Paused(self.generation, self.stop_at or step))
                case msg.StopAt():
                    with self._gate:
                        self._paused, self.stop_at = False, order.step
                        self._gate.notify_all()

    def _terminate(self) -> None:
        """Sends SIGTERM to this process alone, so that its loaders last until its step ends."""
        if signal.getsignal(signal.SIGTERM) is self._inherited_handler:
            os._exit(128 + signal.SIGTERM)  # Under Slurm the inherited handler ignores it.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _describe(self, order: local.Describe) -> None:
        state = introspection.describe(self.rank, self._begun, self.phase)
        self.send(local.Described(state, done=False))
        with suppress(OSError):
            Path(order.flight_record_path).parent.mkdir(exist_ok=True)
            introspection.dump_stacks(order.stacks_path)
            introspection.dump_flight_record(order.flight_record_path)
        self.send(local.Described(state, done=True))

    def _watch_rendezvous(self) -> None:
        """Polls for the rendezvous, since the script calls init_process_group itself."""
        began_at = time.monotonic()
        while not self.in_use:
            if dist.is_initialized():
                self.send(msg.Reached(self.generation, "rendezvous"))
                return
            time.sleep(max(0.005, (time.monotonic() - began_at) / 20))


current: Link | None = None  # set in a process that the zygote forked as a worker
