"""A run's status in words."""

import json
import math
import re
import shlex
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from slurmft.history.entries import Incident
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.report.advice import advise, lost_time

RECENT_INCIDENTS, RECENT_NOTES, RECENT_CHANGES, COSTLIEST = 5, 3, 8, 3
VALUE_COLUMNS, QUOTE_CHARACTERS, EVIDENCE_LINES = 200, 500, 15
LABEL_COLUMNS, SPARK_COLUMNS, BAR_COLUMNS = 12, 32, 20
SPARKS = "▁▂▃▄▅▆▇█"
_ASCII = str.maketrans(SPARKS, "_.-:=+*#")
_GREEN, _YELLOW, _RED, _DIM = "1;32", "1;33", "1;31", "2"
_STATE_STYLES = {"running": _GREEN, "completed": _GREEN, "failed": _RED, "quiet": _RED}
_LEVELS = {"urgent": ("ACT NOW", _RED), "warning": ("WARNING", _YELLOW), "info": ("note", _YELLOW)}
NOTHING_NEEDED = "Nothing is needed."
NO_STEPS = (
    "The script reports no steps, so its progress and the work that a restart loses are unknown. "
    "For a Hugging Face or Lightning Trainer, set run.attach=true or call "
    "slurmft.protect(trainer). In any other loop, use a slurmft.Worker."
)
Status = dict[str, Any]
Lines = Iterator[tuple[str, str]]


def printable(text: str) -> str:
    """Tracebacks and logs are the user's text, and must not steer the reader's terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"


def time_of(status: Status) -> float:
    """A simulation has its own clock, which stopped when it did."""
    ended = status.get("simulated") and status["checkpoints"]
    return float(status["checkpoints"][-1]["created_at"]) if ended else time.time()


def holds_hosts(status: Status) -> bool:
    """Without a live controller, the hosts' states are those that its launch ended with."""
    return bool(status["controller"]) and status["state"] in LIVE_STATES


def host_state(host: dict[str, Any]) -> str:
    return (
        "on probation" if host["on_probation"] and host["state"] == "spare" else str(host["state"])
    )


def progress(step: int, total: int | None) -> str:
    return f"step {step:,}" + (f" of {total:,}" if total else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def quote(text: str) -> str:
    """One short line, so that the job's words cannot pass for another message."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= QUOTE_CHARACTERS else line[:QUOTE_CHARACTERS] + "..."


def batches(first: int, count: int) -> str:
    return f"batch {first:,}" if count == 1 else f"batches {first:,} to {first + count - 1:,}"


def is_progress_known(record: RunRecord) -> bool:
    """A script with no Worker reports no steps, and all the time that it runs counts as useful."""
    return record.has_trained or not record.seconds["useful"]


def resumed(incident: Incident, record: RunRecord) -> str:
    if not is_progress_known(record):
        return "restarted the script, with an unknown loss of work"
    source = f" from {' and '.join(incident.restored_from)}" if incident.restored_from else ""
    return f"resumed at step {incident.resumed_step:,}{source}"


def cost(seconds: float, progress_known: bool) -> str:
    return f"{duration(seconds)} {'lost' if progress_known else 'down'}"


def clock(at: float, form: str = "%d %b %H:%M") -> str:
    return time.strftime(f"{form} %Z", time.localtime(at))


def shown(value: Any) -> str:
    """A config key's value, much as TOML writes it."""
    written = json.dumps(value, ensure_ascii=False)
    return written if len(written) <= VALUE_COLUMNS else f"{written[:VALUE_COLUMNS]}..."


def change(key: str, old: Any, new: Any) -> str:
    if key == "script" and isinstance(old, list) and isinstance(new, list):
        old, new = (shlex.join(map(str, words)) for words in (old, new))
        return f"the script was `{old}` and is now `{new}`"
    if key == "phases":
        return "the phases were changed"
    return f"{key} was {shown(old)} and is now {shown(new)}"


def sparkline(values: Sequence[float]) -> str:
    """Each column is the highest of its values, so no spike is hidden. A NaN shows as "!"."""
    count = min(SPARK_COLUMNS, len(values))
    columns = [
        values[i * len(values) // count : (i + 1) * len(values) // count] for i in range(count)
    ]
    tops = [max(column) / 2 if all(map(math.isfinite, column)) else None for column in columns]
    finite = [top for top in tops if top is not None]  # halved, so their range cannot overflow
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    return "".join(
        "!" if top is None else SPARKS[round((top - low) / (high - low or 1) * 7)] for top in tops
    )


def render(
    status: Status,
    rows: Sequence[dict[str, Any]] = (),
    *,
    columns: int | None = None,
    colour: bool = False,
    blocks: bool = True,
) -> str:
    """`rows` are the newest metrics. Lines wrap at `columns`; without `blocks`, bars are ASCII."""
    now = time_of(status)
    state = "quiet" if status.get("quiet_seconds") else status["state"]
    sections = (
        [("state", f"{state}: {status['reason']}"), *_attention(status)],
        [*_training(status, rows, now), *_changes(status)],
        [*_hosts(status), *_tiers(status, now)],
        list(_goodput(status)),
        list(_incidents(status, now)),
    )
    styles = dict(_LEVELS.values())
    styles["state"] = _STATE_STYLES.get(state, _YELLOW)
    if status["attention"] and styles["state"] == _GREEN:
        styles["state"] = _YELLOW
    lines = []
    for section in sections:
        for label, text in section:
            style = styles.get(label) if section is sections[0] else None
            for part in _wrap(printable(text), columns):
                if colour and style:
                    part = f"\x1b[{style}m{part}\x1b[0m"
                margin = label.ljust(LABEL_COLUMNS)
                lines.append((f"\x1b[{_DIM}m{margin}\x1b[0m" if colour else margin) + part)
                label = ""
        lines.append("")
    screen = "\n".join(lines[:-1])
    return screen if blocks else screen.translate(_ASCII).encode("ascii", "replace").decode()


def _wrap(text: str, columns: int | None) -> list[str]:
    if not columns:
        return text.split("\n")
    wrapper = textwrap.TextWrapper(
        max(20, columns - LABEL_COLUMNS), subsequent_indent="    ", break_on_hyphens=False
    )
    return [part for line in text.split("\n") for part in wrapper.wrap(line)]


def _words(name: str) -> str:
    return {"nan": "NaN", "sdc": "silent corruption"}.get(name, name.replace("_", " "))


def _ago(then: float, now: float) -> str:
    return f"{duration(max(0.0, now - then))} ago"


def _attention(status: Status) -> Lines:
    for problem in status["attention"]:
        yield _LEVELS[problem["level"]][0], problem["summary"]
        if lines := problem["evidence"].splitlines()[-EVIDENCE_LINES:]:
            yield "  evidence", "\n".join(lines)
        yield "  to do", problem["advice"]
    if not status["attention"]:
        yield "to do", NOTHING_NEEDED


def _training(status: Status, rows: Sequence[dict[str, Any]], now: float) -> Lines:
    if status.get("simulated"):
        yield "SIMULATED", "nothing was trained, and every figure follows from assumed inputs"
    if status["job_id"]:
        yield "job", status["job_id"]
    if parent := status["parent"]:
        yield "forked", f"from step {parent['step']:,} of {parent['run_dir']}"
    done = progress(status["step"], status["total_steps"])
    if total := status["total_steps"]:
        done += f" ({1000 * status['step'] // total / 10}%)"
    if (eta := status.get("eta_seconds")) is not None:
        ends = clock(now + min(eta, 1e10), "%a %d %b %H:%M")
        done += f", ETA {duration(eta)} ({ends})"
    yield "progress", done if status["progress_known"] else NO_STEPS
    if losses := [row["loss"] for row in rows if row.get("loss") is not None]:
        finite = list(filter(math.isfinite, losses)) or losses
        span = f"{len(losses):,} steps, {min(finite):.3g} to {max(finite):.3g}"
        yield "loss", f"{losses[-1]:.5g}  {sparkline(losses)}  {span}"
    forms = {
        "tokens_per_second": "{:,.0f} tokens/s",
        "utilization": "{:.1%} model FLOPs utilization",
        "step_seconds": "{:.3g} s a step",
    }
    if speed := [form.format(status[name]) for name, form in forms.items() if status.get(name)]:
        yield "speed", ", ".join(speed)


def _changes(status: Status) -> Lines:
    changes = status["changes"]
    for index, found in enumerate(changes[-RECENT_CHANGES:]):
        what = change(found["key"], found["old"], found["new"])
        yield "" if index else "changes", f"after step {found['step']:,}: {what}"
    if (more := len(changes) - RECENT_CHANGES) > 0:
        yield "", f"and {more} earlier changes, in --json"


def _hosts(status: Status) -> Lines:
    counts = Counter(map(host_state, status["hosts"]))
    in_use = dict.fromkeys(["active", "spare", *counts])
    text = ", ".join(f"{counts[state]:,} {state}" for state in in_use if state != "cordoned")
    text = f"{text if holds_hosts(status) else 'none in use'}, {counts['cordoned']:,} cordoned"
    if cordoned := [host["id"] for host in status["hosts"] if host["state"] == "cordoned"]:
        text += f" ({some(cordoned)})"
    yield "hosts", text


def _tiers(status: Status, now: float) -> Lines:
    snapshots = status.get("snapshots") or {}
    label = "snapshot"
    for tier, where in (("memory", "in memory"), ("peer", "on peers")):
        if found := snapshots.get(tier):
            yield label, f"step {found['step']:,}, {_ago(found['created_at'], now)}, {where}"
            label = ""
    newest = "none yet"
    if status["checkpoints"]:
        last = status["checkpoints"][-1]
        newest = f"step {last['step']:,}, {_ago(last['created_at'], now)}, in {last['uri']}"
    yield "checkpoint", newest


def _goodput(status: Status) -> Lines:
    goodput = status["goodput"]
    wall, seconds = goodput["wall_seconds"], goodput["seconds"]
    what = (
        "was useful" if status["progress_known"] else "had the script running, lost work included"
    )
    yield "goodput", f"{goodput['fraction']:.1%} of {duration(wall)} {what}"
    lost = sorted(((s, cause) for cause, s in seconds.items() if cause != "useful"), reverse=True)
    for spent, cause in lost:
        if spent >= 0.005:
            bar = "▇" * round(BAR_COLUMNS * spent / lost[0][0])
            name = _words(cause)
            yield "", f"{name:<17}{duration(spent):>9}{spent / wall:>8.2%}  {bar}".rstrip()
    for advice in advise(seconds, status["incidents"], status["step"], status["script"])[:1]:
        gain = f"{advice['goodput_gain'] * 100:.2f} points of goodput"
        worth = f"about {duration(advice['saved_seconds'])} so far, or {gain}"
        yield "best change", f"{advice['change']}: {worth}"


def _incidents(status: Status, now: float) -> Lines:
    incidents, known = status["incidents"], status["progress_known"]
    total = f"{len(incidents):,}, {cost(sum(i['lost_seconds'] for i in incidents), known)}"
    if (recent := [i for i in incidents if now - i["detected_at"] < 86400]) != incidents:
        spent = cost(sum(incident["lost_seconds"] for incident in recent), known)
        total += f"; in the last 24 h {f'{len(recent):,}, {spent}' if recent else 'none'}"
    yield "incidents", total if incidents else "none"
    if missed := status.get("unfired_drills"):
        outlook = "never fired" if status["state"] == "completed" else "not fired yet"
        yield "drills", f"{outlook}: {', '.join(missed)}"
    lost = lost_time([i | {"kind": _words(i["kind"])} for i in incidents])
    for key in ("kind", "host"):
        ranked = lost[f"by_{key}"]
        parts = [
            f"{row[key]} {duration(row['seconds'])} ({row['incidents']:,})"
            for row in ranked[:COSTLIEST]
        ]
        if len(ranked) > COSTLIEST:
            parts.append(f"{len(ranked) - COSTLIEST:,} more")
        if parts:
            yield f"  by {key}", ", ".join(parts)
    for index, incident in enumerate(incidents[: -RECENT_INCIDENTS - 1 : -1]):
        when, what = clock(incident["detected_at"]), _words(incident["kind"])
        where = f", step {incident['step']:,}" if known else ""
        headline = f"{when}{where}, {what}: {incident['summary']}"
        yield "" if index else "  newest", headline
        done = dict.fromkeys([*incident["actions"], incident["outcome"]])
        yield "", f"  {'; '.join(done)}; {cost(incident['lost_seconds'], known)}"
        yield "", f"  {incident['advice'] or NOTHING_NEEDED}"
    for note in status["notes"][-RECENT_NOTES:]:
        yield "note", f"{', '.join(note['hosts'])}: {note['summary']}"
    if (more := len(status["notes"]) - RECENT_NOTES) > 0:
        yield "", f"and {more} earlier notes, in --json and the dashboard"
