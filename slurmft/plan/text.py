"""Renders a plan as text for a terminal."""

import textwrap
from collections.abc import Iterator

from slurmft.config import Config
from slurmft.config.schema import Model
from slurmft.plan.formulas import HELD_BYTES_PER_PARAMETER
from slurmft.plan.sheet import GB, Sheet
from slurmft.plan.units import count, size
from slurmft.protocol.pins import OLDER_SLOTS
from slurmft.report.text import LABEL_COLUMNS, Lines, duration, printable

COLUMNS = 100


def render(config: Config, sheet: Sheet) -> str:
    sections = (
        _work,
        _memory,
        _tiers,
        _failures,
        *([_checks] if "checks" in sheet else []),
        _assumed,
    )
    return "\n\n".join("\n".join(_wrap(section(config, sheet))) for section in sections)


def _wrap(lines: Lines) -> Iterator[str]:
    margin = " " * LABEL_COLUMNS
    for label, text in lines:
        start = label.ljust(LABEL_COLUMNS)
        yield textwrap.fill(text, COLUMNS, initial_indent=start, subsequent_indent=margin)


def _many(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _every(steps: int, sheet: Sheet) -> str:
    often = "every step" if steps == 1 else f"every {steps:,} steps"
    return f"{often} ({duration(steps * sheet['step_seconds'])})"


def _work(config: Config, sheet: Sheet) -> Lines:
    rule, days = sheet["rule_of_thumb"], sheet["training_days"]
    model = f"{count(sheet['parameters'])} parameters x {count(sheet['tokens'])} tokens"
    yield "run", f"{model}, on {_many(sheet['chips'], 'chip')} in {_many(sheet['hosts'], 'host')}"
    if sheet["chip_memory"] and config.model == Model():
        yield "", "that is the default [model]; for your own script's, set assume.parameters"
    steps = f"{_many(config.train.steps, 'step')} of {duration(sheet['step_seconds'])}"
    steps += " on average" * bool(config.phases)
    yield "work", f"{sheet['flops']:.3g} FLOPs: {duration(days * 86400)}, in {steps}"
    if sheet["chip_memory"]:
        rough = f"{rule['flops']:.3g} FLOPs, {duration(rule['training_days'] * 86400)}"
        yield "", f"6 x parameters x tokens, which leaves out attention: {rough}"


def _memory(config: Config, sheet: Sheet) -> Lines:
    rule, chip = sheet["rule_of_thumb"], sheet["chip_memory"]
    held = f"{size(rule['state_bytes'])}, or {size(rule['state_per_chip_bytes'])} a chip"
    yield "state", f"{held}, at {HELD_BYTES_PER_PARAMETER} bytes a parameter"
    saved = f"{size(sheet['snapshot_bytes'])}, or up to {size(sheet['shard_bytes'])} a chip"
    yield "snapshot", saved + (": it has no gradients" if chip else ", if spread evenly")
    if chip:
        verdict = "fits" if chip["fits"] else "DOES NOT FIT"
        where = f" on pipeline rank {chip['pp_rank']}" if config.parallel.pp > 1 else ""
        room = f"{config.assume.chip_memory_gb:g} GB"
        yield "chip memory", f"{verdict} in {room}: {size(chip['peak_bytes'])} at the peak{where}"
        for use, nbytes in chip["parts_bytes"].items():
            if nbytes:
                name = "runtime (assumed)" if use == "runtime" else use.replace("_", " ")
                yield "", f"{name:<18}{size(nbytes):>9}"
        if not chip["fits"]:
            yield "", f"try {', '.join(_remedies(config))}"
    else:
        yield "chip memory", "not known for your own script"
    yield "host memory", f"up to {size(sheet['host_memory_bytes'])} for slots and mirrors"
    budget = f"checkpoint.older_snapshots_gb={config.checkpoint.older_snapshots_gb:g}"
    if older := sheet["older_snapshots_bytes"]:
        yield "", f"{size(older)} of it for {OLDER_SLOTS} older snapshots, within {budget}"
    else:
        needed = size(OLDER_SLOTS * sheet["shard_bytes"] * config.cluster.ranks_per_host)
        yield "", f"a spike goes back to a checkpoint: older snapshots need {needed}, and {budget}"


def _remedies(config: Config) -> Iterator[str]:
    if not config.train.activation_checkpointing:
        yield "train.activation_checkpointing=true"
    if config.train.micro_batch > 1:
        yield "a smaller train.micro_batch"
    if config.parallel.pp == 1 and config.parallel.keep_gathered:
        yield "parallel.keep_gathered=false"
    yield "more ranks in parallel.tp, pp or dp"


def _tiers(config: Config, sheet: Sheet) -> Lines:
    def need(tier: str, limit_gb: float) -> str:
        rate = sheet[f"{tier}_bytes_per_second"]
        short = ", which it LACKS, so some are skipped" if rate > limit_gb * GB else ""
        return f"keeping up takes {size(rate)}/s{short}"

    if seconds := sheet["peer_copy_seconds"]:
        rate = need("peer", config.assume.peer_gb_per_second)
        yield "peer", f"{duration(seconds)} to copy a host's snapshot; {rate}"
    else:
        yield "peer", "none: a lost host's state comes from the store"
    often = _every(sheet["durable_every_steps"], sheet)
    rate = need("store", config.assume.store_gb_per_second)
    yield "store", f"{duration(sheet['store_write_seconds'])} to write, {often}; {rate}"


def _failures(config: Config, sheet: Sheet) -> Lines:
    mtbf_hours, waste = sheet["job_mtbf_hours"], sheet["waste_fraction"]
    yield "job MTBF", f"{mtbf_hours:,.2f} h"
    often = _every(sheet["snapshot_every_steps"], sheet)
    yield "interval", f"{sheet['young_daly_seconds']:,.1f} s by Young/Daly: a snapshot {often}"
    if waste < 1:
        wall = duration(sheet["training_days"] * 86400 / (1 - waste))
        yield "waste", f"{waste:.2%}, so the run takes {wall}"
    else:
        yield "waste", "all of the time: the run would hardly advance"
    spares, share = config.cluster.spares, f"{config.assume.spare_confidence * 100:g}%"
    yield (
        "spares",
        f"{sheet['spares_needed']:,} cover {share} of failures, if repaired hosts return",
    )
    lasts = f", which last about {duration(spares * mtbf_hours * 3600)} if none do"
    yield "", f"the config has {spares:,}{lasts if spares else ''}"


def _checks(config: Config, sheet: Sheet) -> Lines:
    for check in sheet["checks"]:
        yield check["name"], printable(f"{check['verdict']}: {check['text']}")


def _assumed(config: Config, sheet: Sheet) -> Lines:
    unused = {"snapshot_bytes_per_parameter", "parameters"}
    if not sheet["chip_memory"]:
        unused = {"chip_memory_gb", "runtime_memory_gb"}
    if not config.assume.step_seconds:
        unused.add("step_seconds")
    keys = [f"{key}={value:g}" for key, value in sheet["assumed"].items() if key not in unused]
    yield "assumed", " ".join(keys)
    yield "", "These are inputs, not measurements. Give your own as assume.KEY=VALUE."
