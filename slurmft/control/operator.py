"""What a person, or Slurm, asks of a live run."""

from slurmft.config.faults import parse_fault
from slurmft.control.course import Course, Phase
from slurmft.control.events import Answer, Asked, Send
from slurmft.control.hosts import Hosts
from slurmft.control.recovery import Recovery
from slurmft.control.trouble import Verdict
from slurmft.errors import InputError
from slurmft.history.entries import RewindChosen, State
from slurmft.history.record import check_rewind
from slurmft.history.requests import Cordon, Inject, Restart, Stop, Uncordon
from slurmft.protocol.messages import Drill
from slurmft.protocol.overrides import Span


class Operator:
    def __init__(self, course: Course, recovery: Recovery, hosts: Hosts) -> None:
        self._course = course
        self._recovery = recovery
        self._hosts = hosts

    def stop(self, state: State, reason: str) -> None:
        course = self._course
        first, course.roster.blameless = course.record.ending is None, True
        course.end(state, reason)
        if not first:
            return
        if course.phase is Phase.TRAINING:
            course.uploads.want_now()  # in case SIGKILL comes before the step has ended
            course.set_state(course.record.state, f"stopping at the end of a step: {reason}")
        self._recovery.pause(Verdict("preemption", [], [], reason) if state == "requeued" else None)

    def on_request(self, event: Asked) -> None:
        try:
            match request := event.request:
                case Stop():
                    self.stop("stopped", "`slurmft stop` was run")
                    text = "stopping"
                case Restart():
                    text = self._restart(request.from_step, request.skips)
                case Cordon():
                    text = self._cordon(request.host)
                case Uncordon():
                    text = self._uncordon(request.host)
                case Inject():
                    text = self._inject(request.fault)
        except InputError as error:
            self._course.context.act(Answer(event.name, False, str(error)))
        else:
            self._course.context.act(Answer(event.name, True, text))

    def _restart(self, from_step: int | None, skips: tuple[Span, ...]) -> str:
        course = self._course
        if from_step is None:
            if course.generation:
                self._recovery.pause(Verdict("operator", [], [], "`slurmft restart` was run"))
            return "restarting the workers at the end of this step"
        check_rewind(course.record, from_step, skips)
        detours = course.record.detours.skipping(skips)
        course.context.journal(RewindChosen(course.context.now, from_step, True, detours))
        course.trace_step = None
        summary = f"`slurmft restart` took the run back to step {from_step}"
        self._recovery.trouble.planned = Verdict("operator", [], [], summary, skipped=skips)
        self._recovery.interrupt()
        return f"going back to step {from_step:,}"

    def _inject(self, text: str) -> str:
        """Passed on and forgotten, so that whatever follows is found the ordinary way."""
        course = self._course
        if not course.config.run.allow_inject:
            raise InputError("the run was not started with run.allow_inject=true")
        fault = parse_fault(text, course.config.parallel.world_size)
        host = course.roster.host_of(fault.rank)
        if course.phase is not Phase.TRAINING or not course.uses_worker or not host:
            raise InputError("the run is not in a Worker's steps just now")
        course.context.act(Send(host, Drill(fault.rank, text)))
        return f"{fault.kind} is on its way to rank {fault.rank} on {host}"

    def _cordon(self, host: str) -> str:
        roster, allocation = self._course.roster, self._course.allocation
        if host not in self._course.record.hosts:
            raise InputError(f"{host} is not one of the run's hosts")
        if not roster.is_member(host):
            roster.cordon(host, roster[host].reason, lasting=True)
            return f"{host} was cordoned already, and now stays so until it is uncordoned"
        ranks = roster.ranks(host)
        can_go_on = roster.has_spare() or allocation.can_requeue or allocation.min_hosts
        if ranks and not can_go_on and host not in roster.leaving:
            raise InputError(f"no spare is left to replace {host}, so that would end the run")
        summary = f"{host} was cordoned by an operator"
        self._hosts.drain(Verdict("operator", ranks, [host], summary), lasting=True)
        return f"{host} is cordoned"

    def _uncordon(self, host: str) -> str:
        record = self._course.record
        if host not in record.hosts or record.hosts[host].state != "cordoned":
            raise InputError(f"{host} is not cordoned")
        if host not in self._course.allocation.domains:
            self._course.roster.forget(host)
            return f"{host} may be used again after the next requeue"
        self._hosts.readmit([host], "was uncordoned by an operator")
        return f"{host} is a spare again"
