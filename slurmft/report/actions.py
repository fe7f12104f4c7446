"""What the run did about each incident, in order and in words."""

import math
from collections import defaultdict
from collections.abc import Iterator

from slurmft.history.actions import Action
from slurmft.history.entries import Incident
from slurmft.history.record import RunRecord
from slurmft.report.text import batches, counted, resumed, some

NEARBY_INCIDENTS = 16  # how far from an action its incident is looked for
TOGETHER_SECONDS = 5.0  # Spares that are lost a moment apart share an incident.


def actions_by_incident(record: RunRecord) -> list[list[str]]:
    owned: dict[int, list[Action]] = defaultdict(list)
    for action, owner in _owners(record):
        owned[owner.number].append(action)
    return [_tell(incident, owned[incident.number], record) for incident in record.incidents]


def _owners(record: RunRecord) -> Iterator[tuple[Action, Incident]]:
    """Matches actions to incidents. One that none called for, as the first launch, is left out."""
    set_aside: dict[str, Incident | None] = {}  # why each host is out of training
    vacated: dict[int | None, Incident | None] = {}  # why each node rank is empty
    for action in record.actions:
        first = max(0, action.incidents - NEARBY_INCIDENTS)
        nearby = record.incidents[first : action.incidents + NEARBY_INCIDENTS]
        # An incident may be journaled just after its first action, but at the same time.
        outages = (i for i in reversed(nearby) if i.outage and i.detected_at <= action.at)
        owner = next(outages, None)
        if owner and (owner.recovered_at or math.inf) < action.at:
            owner = None
        if action.kind == "launched":
            set_aside, vacated = {}, {}
        elif action.kind == "promoted":
            owner = vacated.pop(action.node_rank, owner)
            set_aside.pop(action.host, None)
        elif action.kind == "readmitted":
            owner = set_aside.pop(action.host, None)
        elif action.kind == "tested":
            owner = set_aside.get(action.host)
        elif action.host:
            owner = _naming(action, nearby, owner) or set_aside.get(action.host) or owner
            set_aside[action.host] = vacated[action.node_rank] = owner
        if owner:
            yield action, owner


def _naming(action: Action, nearby: list[Incident], outage: Incident | None) -> Incident | None:
    """The incident about the action's host, among those of the same outage or moment."""
    since = outage.detected_at if outage else action.at - TOGETHER_SECONDS
    until = (outage.recovered_at or math.inf) if outage else action.at
    named = [i for i in nearby if since <= i.detected_at <= until and action.host in i.hosts]
    if action.kind == "benched":  # A lost host is never drained.
        named = [incident for incident in named if incident.kind != "host_lost"]
    earlier = [i for i in named if i.detected_at <= action.at and i.number <= action.incidents]
    return earlier[-1] if earlier else named[0] if named else None


def _tell(incident: Incident, actions: list[Action], record: RunRecord) -> list[str]:
    ended_at = incident.recovered_at or math.inf
    told = _together([action for action in actions if action.at <= ended_at])
    told += [f"skipped {batches(first, count)}" for first, count in incident.skipped]
    if incident.resumed_step is not None and incident.recovered_at is not None:
        told.append(resumed(incident, record))
    elif incident.kind == "storage" and not incident.outage and ended_at > incident.detected_at:
        told.append("kept trying the store, and went on training")
    return told + _together([action for action in actions if action.at > ended_at])


def _together(actions: list[Action]) -> list[str]:
    """Like actions are told as one, at the time of the first. The spares follow the last move."""
    groups: dict[str, list[Action]] = defaultdict(list)
    for action in actions:
        groups[action.kind].append(action)
    told = [_words(group) for group in groups.values()]
    if moves := [action for action in actions if action.host]:
        spares = moves[-1].count
        place = max(index for index, group in enumerate(groups.values()) if group[0].host)
        told[place] += f", which left {counted(spares, 'spare') if spares else 'no spare'}"
    return told


def _words(group: list[Action]) -> str:
    hosts = list(dict.fromkeys(action.host for action in group))
    names, is_one = some(hosts), len(hosts) == 1
    times = f" {len(group):,} times" * (len(group) > 1)
    match group[0].kind:
        case "cordoned":
            return f"cordoned {names}"
        case "benched":
            return f"moved the ranks off {names}"
        case "promoted":
            return f"the {'spare' if is_one else 'spares'} {names} took over"
        case "tested":
            return f"tested {names} again"
        case "readmitted":
            return f"took {names} back as {'a spare' if is_one else 'spares'}"
        case "launched":
            return f"started again{times} on {counted(group[-1].count, 'host')}"
        case "requeued":
            return f"requeued the job{times}"
        case "failed":
            return f"gave up{times}"
    return group[0].kind
