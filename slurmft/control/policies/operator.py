"""Checks what a person asks of a live run, and turns it into a decision and an answer."""

from slurmft.config.faults import parse_fault
from slurmft.control import decisions
from slurmft.control.decisions import Decision, Verdict
from slurmft.control.events import FindExtraJobs, Send
from slurmft.control.shared_state import Component
from slurmft.errors import InputError
from slurmft.history.record import check_rollback
from slurmft.history.requests import (
    AddSpares,
    Cordon,
    Inject,
    Request,
    Restart,
    Save,
    Stop,
    Uncordon,
)
from slurmft.protocol.messages import Drill

Outcome = tuple[Decision | None, str]  # with the answer for the person, unless that comes later


class OperatorPolicy(Component):
    """Owns no state. It answers each request from the record and the membership."""

    def on_request(self, request: Request, training: bool) -> Outcome:
        """Raises InputError if the request is refused."""
        match request:
            case Stop():
                return decisions.StopRun("stopped", "`slurmft stop` was run"), "stopping"
            case Restart() if request.values:
                return self._change(request), ""
            case Restart():
                return self._restart(request)
            case Save():
                return None, str(self._save())
            case Cordon():
                return self._cordon(request.host)
            case Uncordon():
                return self._uncordon(request.host)
            case AddSpares():
                self._context.act(FindExtraJobs())
                return None, "the run will take the job's nodes when it starts"
            case Inject():
                return None, self._inject(request.fault, training)

    def _save(self) -> int:
        if self._state.generation and self._record.resumed and not self._state.uses_worker:
            raise InputError("the script has no slurmft.Worker, so only it can save its state")
        step = self._record.step
        self._state.uploads.want_after(step)
        self._state.intervals.hurry(step)
        return step

    def _change(self, request: Restart) -> Decision:
        """Every process reads the config once, so the run saves and is launched again."""
        rollback = None if request.from_step is None else self._rollback(request.from_step, request)
        if self._state.uploads.failures and not rollback:
            raise InputError(
                f"a change would lose steps just now, since {self._state.uploads.error}"
            )
        reason = f"`slurmft restart` changes {', '.join(request.values)}"
        return decisions.StopRun("recovering", reason, rollback=rollback)

    def _restart(self, request: Restart) -> Outcome:
        step, skips = request.from_step, request.skips
        if step is None:
            restart = decisions.RestartAfterStep(Verdict("operator", "`slurmft restart` was run"))
            answer = "restarting the workers at the end of a step"
            return restart if self._state.generation else None, answer
        rollback = self._rollback(step, request)
        summary = f"`slurmft restart` took the run back to step {step}"
        verdict = Verdict("operator", summary, skipped=skips)
        return decisions.RestartNow(verdict, rollback=rollback), f"going back to step {step:,}"

    def _rollback(self, step: int, request: Restart) -> decisions.Rollback:
        check_rollback(self._record, step, request.skips)
        return decisions.Rollback(step, self._record.overrides.skipping(request.skips), exact=True)

    def _inject(self, text: str, training: bool) -> str:
        """The fault is passed on and forgotten, so that what follows is found the ordinary way."""
        if not self._config.run.allow_inject:
            raise InputError("the run was not started with run.allow_inject=true")
        fault = parse_fault(text, self._config.parallel.world_size)
        host = self._hosts.host_of(fault.rank)
        if not training or not self._state.uses_worker or not host:
            raise InputError("a fault can be injected only while the run's Worker is training")
        self._context.act(Send(host, Drill(fault.rank, text)))
        return f"{fault.kind} is on its way to rank {fault.rank} on {host}"

    def _cordon(self, host: str) -> Outcome:
        hosts, allocation = self._hosts, self._hosts.allocation
        if host not in self._record.hosts:
            raise InputError(f"{host} is not one of the run's hosts")
        if not hosts.is_member(host):
            answer = f"{host} was cordoned already, and now stays so until it is uncordoned"
            return decisions.CordonHost(host, lasting=True), answer
        can_go_on = hosts.has_spare() or allocation.can_requeue or allocation.min_hosts
        if (ranks := hosts.ranks(host)) and not can_go_on and host not in hosts.draining:
            raise InputError(f"no spare is left to replace {host}, so that would end the run")
        verdict = Verdict("operator", f"{host} was cordoned by an operator", [host], ranks)
        return decisions.DrainHost(verdict, lasting=True), f"{host} is cordoned"

    def _uncordon(self, host: str) -> Outcome:
        if host in self._hosts.on_probation:
            raise InputError(f"{host} is being tested, and becomes a spare if it passes")
        if host not in self._record.hosts or self._hosts[host].state != "cordoned":
            raise InputError(f"{host} is not cordoned")
        readmit = decisions.ReadmitHosts([host], "was uncordoned by an operator")
        if host not in self._hosts.allocation.domains:
            return readmit, f"{host} may be used again after the next requeue"
        return readmit, f"{host} is a spare again"
