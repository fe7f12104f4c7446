"""What a policy can decide. Only `control.recovery` carries decisions out."""

from msgspec import Struct

from slurmft.history.entries import State
from slurmft.protocol.overrides import ScheduleOverrides, Span


class Verdict(Struct, frozen=True):
    """The reason for a decision: what went wrong, and where. It becomes an incident."""

    kind: str
    summary: str
    hosts: list[str] = []
    ranks: list[int] = []
    evidence: str = ""
    suspects: tuple[str, ...] = ()  # hosts, when none is clearly the culprit
    skipped: tuple[Span, ...] = ()  # batches


class Rollback(Struct, frozen=True):
    """The run resumes from this step or, unless `exact`, from the newest restore point up to it."""

    step: int
    overrides: ScheduleOverrides | None = None  # the new ones, if they change
    bad_step: int | None = None  # the step that the new overrides are to get around
    exact: bool = False


class Decision(Struct, frozen=True, kw_only=True):
    """Any decision may also take the run back, or end it for a person to look at."""

    rollback: Rollback | None = None
    fail: str = ""  # why the run ends as failed


class RestartNow(Decision, frozen=True):
    """End the generation at once. With no verdict, the evidence so far is the reason."""

    verdict: Verdict | None
    fault_at: float | None = None  # when the fault began, if that was before it was detected
    trace_step: int | None = None  # after a NaN: replay this step, and report where the NaN arose


class RestartAfterStep(Decision, frozen=True):
    """End the generation when the current step is done, so that no work is lost."""

    verdict: Verdict


class EndReplay(Decision, frozen=True):
    """End a generation that only traced a step. It belongs to an incident that is open already."""

    summary: str
    verdict: Verdict | None = None  # Its hosts are drained. With none, the step is traced again.


class AbortLaunch(Decision, frozen=True):
    """All hosts share a fault. The launch fails, and the drains for that fault are called off."""


class StopRun(Decision, frozen=True):
    """Finish the current step, save it, and end the launch in this state."""

    state: State
    reason: str


class LoseHost(Decision, frozen=True):
    """The host is gone, and its snapshots with it."""

    host: str
    reason: str
    evidence: str = ""
    fault_at: float | None = None


class DrainHost(Decision, frozen=True):
    """The verdict's host still works. It leaves after this step, and serves its shards first."""

    verdict: Verdict
    lasting: bool = False  # later launches exclude it until it is uncordoned


class EvictHost(Decision, frozen=True):
    """The verdict's host cannot be trusted. It leaves at once and for good, with its snapshots."""

    verdict: Verdict


class CordonHost(Decision, frozen=True):
    """Cordon a host that runs no ranks. Its fault has an incident already, and no worker halts."""

    host: str
    lasting: bool = False


class ReadmitHosts(Decision, frozen=True):
    """Start these hosts' agents again. One outside this allocation is free for later launches."""

    hosts: list[str]
    reason: str
    blameless_since: float | None = None  # their losses since then were Slurm's doing
    left_out: list[str] = []  # the other hosts of that Slurm step, which do not come back
    evidence: str = ""


class BeginProbation(Decision, frozen=True):
    """Start a cordoned host's agent again, to test whether the host is sound."""

    host: str


class AdmitHost(Decision, frozen=True):
    """The host has passed its probation, and becomes a spare."""

    host: str


class KeepHost(Decision, frozen=True):
    """The host stays cordoned and in the job, where only an operator can readmit it."""

    host: str


class GiveBackHost(Decision, frozen=True):
    """The cordoned host leaves the job too."""

    host: str
    blameless: bool = False  # It was lost only because its job ended, so later jobs may use it.
