"""A few agents, each played by itself."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from slurmft.control import events as ev
from slurmft.protocol import messages as msg
from slurmft.simulation.agent import Agent

if TYPE_CHECKING:
    from slurmft.simulation.world import World


class Agents:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._clock = world.clock
        self.by_name: dict[str, Agent] = {}
        self.controller_cut_until = self.duplicate_chance = 0.0

    def start(self, hosts: list[str]) -> None:
        for host in hosts:
            self._remove(host)
            self.by_name[host] = agent = Agent(self._world, self, host)
            self._clock.after(self._world.jitter(), agent.connect)

    def send(self, sends: list[ev.Send]) -> None:
        for send in sends:
            if agent := self.by_name.get(send.host):
                agent.hear(send.order)

    def broadcast(self, order: msg.Order) -> None:
        for agent in self.by_name.values():
            agent.hear(order)

    def say(self, host: str, message: msg.AgentMessage) -> None:
        if self.is_up(host):
            self.by_name[host].say(message)

    def crash(self, host: str, failed: msg.Failed) -> None:
        if (crew := self.by_name[host].crew) and crew.alive:
            crew.alive = False
            self.say(host, failed)

    def kill(self, host: str, silently: bool) -> None:
        if self.is_up(host):
            agent = self.by_name[host]
            noticed = agent.joined and not silently and agent.open_at() <= self._clock.now
            agent.die()
            if noticed:
                self._world.shell.post(ev.Disconnected(host))

    def close(self) -> None:
        for host in list(self.by_name):
            self._remove(host)

    def is_up(self, host: str) -> bool:
        return host in self.by_name and self.by_name[host].alive

    def beating(self) -> Collection[str]:
        now = self._clock.now
        return [name for name, a in self.by_name.items() if a.joined and a.open_at() <= now]

    def mirrors_of(self, host: str) -> list[str]:
        return [
            name
            for name, agent in self.by_name.items()
            if agent.start and any(address.ip == host for address, _ in agent.start.mirrors)
        ]

    def reachable_at(self, hosts: Collection[str]) -> float:
        return max(self.by_name[host].cut_until for host in hosts)

    def lose_controller(self) -> None:
        for agent in self.by_name.values():
            agent.disconnect()

    def find_controller(self) -> None:
        for agent in self.by_name.values():
            self._clock.after(10 * self._world.jitter(), agent.connect)

    def is_controller_cut_off(self) -> bool:
        return self.controller_cut_until > self._clock.now

    def _remove(self, host: str) -> None:
        if agent := self.by_name.pop(host, None):
            agent.die()
            agent.shelf.close()
