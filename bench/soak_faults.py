"""soak.py's faults, which are all signals to pids, and the repairs that a site would make."""

import random
import sched
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeVar

from recovery_jobs import family, kill
from soak_run import Run

from tests.minio import Minio

# Dealt in a random order, and then again. What is frozen stays so; what is paused wakes up.
DECK = Counter(
    {
        "kill worker": 12,
        "freeze worker": 4,
        "kill zygote": 2,
        "kill host": 8,
        "kill pair": 2,  # a host with its peer, which leaves only the store
        "freeze host": 3,
        "pause host": 2,
        "kill controller": 9,
        "freeze controller": 1,
        "pause controller": 3,
        "kill store": 4,
        "pause store": 2,
    }
)
BURSTS = {1: 5, 2: 3, 3: 2}  # how many faults come before the run has recovered, and how often
PAUSE_SECONDS = (2, 16)  # either side of the deadlines for a silent host and a hang
OUTAGE_SECONDS = (5, 45)
REPAIR_SECONDS = (2, 10)
CALM_SECONDS = (0, 6)
PATIENCE_SECONDS = 400
T = TypeVar("T")


class Stuck(Exception):
    pass


class Chaos:
    def __init__(self, run: Run, store: Minio, seed: int) -> None:
        self._run, self._store = run, store
        # Apart, so that the order of the faults does not depend on how the run answers them.
        self._plan, self._luck = random.Random(seed), random.Random(f"victims {seed}")
        self._cards = self._deal()
        self._timers = sched.scheduler()
        self._doomed: set[int] = set()  # agents that the controller has yet to give up
        self._paused: set[int] = set()
        self._struck: set[int] = set()  # killed or frozen: to hit one again would be no fault
        self._store_is_down = False
        self._repairs: dict[str, subprocess.Popen | None] = {}
        self.spared_host = f"host{run.node_count - 1}"  # so that one agent lives through it all
        self.spare_controller = False
        self.faults: Counter[str] = Counter()
        self.in_recovery = self.together = self.repaired = 0

    def burst(self) -> None:
        """One to three faults, and then the run must get back to training by itself."""
        (count,) = self._plan.choices(list(BURSTS), list(BURSTS.values()))
        self._sleep(self._plan.uniform(*CALM_SECONDS))
        for index in range(count):
            kind, at_once = next(self._cards), self._plan.random() < 0.4
            if self.spare_controller and kind in ("kill controller", "freeze controller"):
                continue
            if index and not at_once:
                self._await_recovery()
            self.together += bool(index and at_once)
            self._strike(*kind.split())
        self.settle()

    def settle(self) -> None:
        self._until(lambda: not self._doomed and not self._paused, "lost hosts to be cordoned")
        for _ in range(3):  # since steps from before the fault may still be reported
            step = self._status["step"]
            self._until(
                lambda step=step: (
                    self._status["state"] == "running" and self._status["step"] > step
                ),
                "training to go on",
            )

    def heal(self) -> None:
        def is_whole() -> bool:
            return all(h["state"] != "cordoned" and h["pid"] for h in self._status["hosts"])

        self._until(lambda: not self._store_is_down and is_whole(), "every host to be back")
        self.settle()

    def _deal(self) -> Iterator[str]:
        while True:
            yield from self._plan.sample(list(DECK.elements()), DECK.total())

    def _await_recovery(self) -> None:
        """Not every fault leads to one."""
        deadline = time.monotonic() + PAUSE_SECONDS[1] * bool(self._doomed) + 2
        self._until(
            lambda: self._status["state"] == "recovering" or time.monotonic() > deadline,
            "a recovery",
            0.02,
        )
        time.sleep(self._luck.uniform(0, 0.3))

    def _strike(self, action: str, part: str) -> None:
        name, pids = self._until(lambda: self._choose(part), f"a {part} to {action}", 0.05)
        state = self._status["state"]
        if part == "store":
            self._store_is_down = True
        if (action, part) == ("kill", "store"):
            self._store.stop()
        else:
            kill(pids, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        if part == "store":
            self._later(OUTAGE_SECONDS, self._mend_store, action, pids)
        elif action == "pause":
            self._paused.add(pids[0])
            self._later(PAUSE_SECONDS, self._wake, pids)
        else:
            self._struck.update(family(pids[0]) if action == "kill" else (), pids)
            self._doomed |= {host["pid"] for host in self._status["hosts"]}.intersection(pids)
        self.faults[f"{action} {part}"] += 1
        self.in_recovery += state == "recovering"
        self._say(f"{action} {name} (pid {pids[0]}) while {state}")

    def _choose(self, part: str) -> tuple[str, list[int]] | None:
        if part == "store":
            return None if self._store_is_down else ("the store", [self._store._process.pid])
        living = set(family(self._run.process.pid))
        self._struck &= living
        ours = living - self._paused - self._struck
        if part == "controller":
            pid = (self._status["controller"] or {}).get("pid")
            return ("the controller", [pid]) if pid in ours else None
        usable = [host for host in self._status["hosts"] if host["state"] != "cordoned"]
        hosts = [h for h in usable if h["pid"] in ours and h["id"] != self.spared_host]
        if part == "worker":
            found = [
                (f"rank {worker['rank']} on {host['id']}", [worker["pid"]])
                for host in hosts
                for worker in host["workers"]
                if worker["pid"] in ours
            ]
        elif part == "zygote":
            found = [(f"the zygote of {h['id']}", family(h["pid"])[1:2]) for h in hosts]
            found = [(name, pids) for name, pids in found if ours.intersection(pids)]
        elif part == "host" and self._can_lose(1, usable):
            found = [
                (f"{host['state']} {host['id']}", family(host["pid"]))
                for host in hosts
                for _ in range(3 if host["state"] == "active" else 1)
            ]
        elif part == "pair" and self._can_lose(2, usable):
            ring = [host for host in usable if host["state"] == "active"]  # each mirrors the last
            found = [
                (f"{a['id']} and its peer {b['id']}", family(a["pid"]) + family(b["pid"]))
                for a, b in pairwise([*ring, ring[0]])
                if a in hosts and b in hosts
            ]
        else:
            found = []
        return self._luck.choice(found) if found else None

    def _can_lose(self, count: int, usable: list[dict]) -> bool:
        """With no spare a local run ends, as it should. One is left for the controller to use."""
        sound = [host for host in usable if host["pid"] not in self._doomed | self._paused]
        return len(sound) - count > self._run.node_count

    def _wake(self, pids: list[int]) -> None:
        kill(set(pids) & set(family(self._run.process.pid)), signal.SIGCONT)
        self._paused.discard(pids[0])
        self._say(f"wake pid {pids[0]}")

    def _mend_store(self, action: str, pids: list[int]) -> None:
        if action == "kill":
            self._store.start()
        else:
            kill(pids, signal.SIGCONT)
        self._store_is_down = False
        self._say("the store is back")

    def _look(self) -> None:
        self._timers.run(blocking=False)
        self._status = self._run.status()
        self._doomed &= {h["pid"] for h in self._status["hosts"] if h["state"] != "cordoned"}
        for host, command in list(self._repairs.items()):
            if command and command.poll() is not None:
                self.repaired += command.returncode == 0
                del self._repairs[host]
                self._status = self._run.status()
        for host in self._status["hosts"]:
            if host["state"] == "cordoned" and host["id"] not in self._repairs:
                self._repairs[host["id"]] = None
                self._later(REPAIR_SECONDS, self._uncordon, host["id"])

    def _uncordon(self, host: str) -> None:
        self._repairs[host] = self._run.begin("uncordon", str(self._run.path), host)
        self._say(f"uncordon {host}")

    def _until(self, condition: Callable[[], T | None], what: str, pause: float = 0.2) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._run.process.poll() is None:
            self._look()
            if result := condition():
                return result
            if time.monotonic() > deadline:
                raise Stuck(f"waited {PATIENCE_SECONDS} s for {what}")
            time.sleep(pause)
        raise Stuck(f"the run ended: {self._run.status()['reason']}")

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self._until(lambda: time.monotonic() >= end, "the next fault")

    def _later(self, seconds: tuple[int, int], action: Callable, *arguments: object) -> None:
        self._timers.enter(self._luck.uniform(*seconds), 0, action, arguments)

    def _say(self, text: str) -> None:
        print(f"{time.strftime('%T')} step {self._status['step']:5}  {text}")
