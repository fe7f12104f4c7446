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
from typing import TypeVar

import torch.distributed as dist

from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.system.packets import Packets
from slurmft.worker import groups
from slurmft.worker.guards import introspection

Order = TypeVar("Order")
Orders = queue.SimpleQueue[tuple[Order, int | None] | None]  # None ends a wait for an order.


class Interrupted(BaseException):
    """The generation is over. It is no Exception, so that a script's handlers let it pass."""


class Link:
    """Owns the socket, the threads that serve it, and the orders that wait for the loop."""

    def __init__(self, packets: Packets[msg.ToWorker], generation: int) -> None:
        self.rank = int(os.environ["RANK"])
        self.sources: Orders[local.Source | msg.RewindRefused] = queue.SimpleQueue()
        self.grants: Orders[local.Grant] = queue.SimpleQueue()
        self.in_place = False  # whether the script is inside a function marked `in_place`
        self.reentrant = False  # whether the agent may ask this process to leave its step
        self.leaving = threading.Event()
        self._rejoins: queue.SimpleQueue[local.Rejoin] = queue.SimpleQueue()
        self._inherited_handler = signal.getsignal(signal.SIGTERM)
        self._packets = packets
        self._gate = threading.Condition()
        self._begin(generation)

    def _begin(self, generation: int) -> None:
        """Forgets every order, as a process that was forked for this generation would have none."""
        self.generation = generation
        self.cadence: msg.Cadence | None = None
        self.audit_step: int | None = None
        self.stop_at: int | None = None
        self.stops_in_place = False
        self.in_use = False  # whether the script has entered a Worker
        self.phase = "start-up"
        self._drills: list[str] = []
        self._begun = self._first_step = 0
        self._paused = self._aborted = False
        self.leaving.clear()
        for orders in (self.sources, self.grants):
            while not orders.empty():
                if (order := orders.get()) and order[1] is not None:
                    os.close(order[1])

    def start(self) -> None:
        threading.Thread(target=self._listen, name="slurmft_listen", daemon=True).start()
        self.watch_rendezvous()

    def watch_rendezvous(self) -> None:
        threading.Thread(target=self._poll_rendezvous, name="slurmft_poll", daemon=True).start()

    def send(self, message: msg.FromWorker, fd: int | None = None) -> None:
        """After an abort any number may be wrong, so no step, snapshot or alarm is reported."""
        if not self._aborted:
            self._packets.send(message, fd)

    def take(self, orders: Orders[Order]) -> tuple[Order, int | None]:
        self.check()
        if (order := orders.get()) is None:
            raise Interrupted
        return order

    def check(self) -> None:
        if self.leaving.is_set():
            raise Interrupted

    def set_reentrant(self, reentrant: bool) -> None:
        if reentrant != self.reentrant:
            self.reentrant = reentrant
            self.send(local.Reentrant(reentrant))

    def stop_reentering(self) -> None:
        """Raises if the function that has just returned may have seen an abort."""
        with self._gate:
            self.check()
            self.set_reentrant(False)

    def abort(self) -> None:
        with self._gate:
            self._aborted = True
            groups.abort()

    def await_rejoin(self) -> local.Rejoin:
        self._packets.send(local.Left())
        return self._rejoins.get()

    @property
    def has_stepped(self) -> bool:
        """Whether it has begun a step after this generation's first."""
        return self._begun > self._first_step

    def take_drills(self) -> list[str]:
        return [self._drills.pop() for _ in range(len(self._drills))]

    def may_begin(self, step: int) -> bool:
        """Waits out a pause. Returns False if the run stops before this step."""
        with self._gate:
            self._gate.wait_for(lambda: not self._paused or self.leaving.is_set())
            self.check()
            if self.stop_at is not None and step > self.stop_at:
                return False
            self._begun, self._first_step = step, self._first_step or step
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
                case local.Leave():
                    self._leave()
                case local.Rejoin():
                    self._begin(order.generation)
                    self._rejoins.put(order)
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
                        self.stops_in_place = order.in_place
                        self._gate.notify_all()

    def _leave(self) -> None:
        with self._gate:
            if not self.reentrant:  # The order has crossed with the news of that.
                os.kill(os.getpid(), signal.SIGKILL)
            self.leaving.set()
            self.sources.put(None)
            self.grants.put(None)
            self._gate.notify_all()
            with suppress(Exception):  # The training thread tries again, and gives the reason.
                self.abort()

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

    def _poll_rendezvous(self) -> None:
        """Polls for the rendezvous, since the script calls init_process_group itself."""
        began_at = time.monotonic()
        while not self.in_use and not self.leaving.is_set():
            if dist.is_initialized():
                self.send(msg.Reached(self.generation, "rendezvous"))
                return
            time.sleep(max(0.005, (time.monotonic() - began_at) / 20))


current: Link | None = None  # set in a process that the zygote forked as a worker
