"""What is checked before the money is spent. `plan`, `doctor` and `submit --dry-run` share these.

They write nothing. A check that fails would have the launch refused, and a warning would not.
"""

import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from slurmft.config import Config, phases
from slurmft.config.checks import check_cluster, check_same_run
from slurmft.data.corpus import survey
from slurmft.errors import Error
from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from slurmft.launcher.prepare import identity_of
from slurmft.launcher.resume import carry_over, resume_step
from slurmft.plan import formulas
from slurmft.plan.result import Result
from slurmft.plan.units import count, size
from slurmft.report.text import duration
from slurmft.train import layout

# Beyond about this many, repeated data adds next to nothing (Muennighoff et al., 2023).
MAX_EPOCHS = 16
SHOWN_SOURCES = 100


def checks(config: Config, is_builtin: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Each check by name. Of a user's own script, only `assume.parameters` tells anything."""
    found: dict[str, Callable[[Config], Result]] = {"layout": lambda c: _layout(c, is_builtin)}
    if is_builtin:
        found |= {"data": _data, "schedule": _schedule}
    if is_builtin or config.assume.parameters:
        found |= {"store size": _store_size, "upload": _upload}
    if config.checkpoint.on_written:
        found["on_written"] = _on_written
    for name, check in found.items():
        yield name, partial(_attempt, check, config)


def _attempt(check: Callable[[Config], Result], config: Config) -> Result:
    try:
        return check(config)
    except (Error, OSError) as error:
        return Result("FAIL", str(error))
    except ArithmeticError:
        return Result("FAIL", "a figure overflows: check the exponents of the assume keys")


def _judge(facts: str, problems: list[str]) -> Result:
    return Result("warn" if problems else "ok", "; ".join([*problems, facts]))


def _layout(config: Config, is_builtin: bool) -> Result:
    check_cluster(config)
    if is_builtin:
        layout.check(config)
    parallel, cluster = config.parallel, config.cluster
    return Result(
        "ok",
        f"tp {parallel.tp} x pp {parallel.pp} x dp {parallel.dp}; hosts: "
        f"{formulas.hosts(config):,} active, {cluster.spares:,} spare",
    )


def _data(config: Config) -> Result:
    run = RunDir(config.run.dir)
    saved = run.info().identity if run.exists() and read_record(run).has_trained else {}
    if resuming := saved.get("trainer") == "built-in":
        config, _ = carry_over(config, ())
    data = survey(config, resuming)
    if resuming:
        check_same_run(saved, identity_of(config, data), str(run.path), resume_step(config))
    epochs = sorted(data.samples.epochs().items(), key=lambda each: -each[1])
    listed = ", ".join(f"{name} {_epochs(number)}" for name, number in epochs[:SHOWN_SOURCES])
    listed += f" and {len(epochs) - SHOWN_SOURCES:,} more" * (len(epochs) > SHOWN_SOURCES)
    have, need = data.samples.stream.tokens, formulas.tokens(config)
    problems = list(data.samples.warnings())
    if epochs[0][1] > MAX_EPOCHS:
        name, number = epochs[0]
        problems.append(
            f"{name} would be read {_epochs(number)} times: add data, or lower its weight or "
            "train.steps"
        )
    return _judge(f"{count(have)} tokens, for a run of {count(need)}; epochs: {listed}", problems)


def _epochs(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _schedule(config: Config) -> Result:
    train, problems = config.train, []
    end, periods = train.decay_steps or train.steps, phases.periods(config)
    if train.warmup_steps >= train.steps:
        problems.append(f"the run ends inside train.warmup_steps = {train.warmup_steps:,}")
    if train.decay == "wsd" and (train.decay_start_step or end * 4 // 5) >= min(end, train.steps):
        problems.append("the rate never decays: lower train.decay_start_step or train.decay_steps")
    if late := [period.start_step for period in periods if not period.steps]:
        problems.append(f"the run ends before the phase from step {late[0]:,}")
    shapes = ", ".join(
        f"{each.train.global_batch:,} x {each.data.seq_len:,} tokens from step {start_step:,}"
        for start_step, steps, each in periods
        if steps
    )
    return _judge(f"{train.decay} over {train.steps:,} steps; {shapes}", problems)


def _store_size(config: Config) -> Result:
    kept, each = formulas.kept_checkpoints(config), formulas.state_bytes(config)
    facts = f"up to {size(kept * each)} at the end: {kept:,} checkpoints of {size(each)}"
    uri, problems = RunDir(config.run.dir).checkpoint_uri(config.checkpoint.uri), []
    if "://" not in uri:
        folder = next(folder for folder in (Path(uri), *Path(uri).parents) if folder.exists())
        if (free := shutil.disk_usage(folder).free) < kept * each:
            problems.append(
                f"{folder} has only {size(free)} free: choose another checkpoint.uri, or keep "
                "fewer with checkpoint.keep_daily and keep_every_steps"
            )
    return _judge(facts, problems)


def _upload(config: Config) -> Result:
    seconds, limit = formulas.upload_seconds(config), config.checkpoint.upload_timeout_seconds
    rate, problems = config.assume.store_gb_per_second, []
    if seconds > limit:
        problems.append(
            "every checkpoint would time out: raise checkpoint.upload_timeout_seconds to "
            f"{math.ceil(2 * seconds):,}, or use a faster store"
        )
    every_seconds = config.checkpoint.keep_every_steps * formulas.step_seconds(config)
    if 0 < every_seconds < seconds:
        problems.append("training would wait for milestones: raise checkpoint.keep_every_steps")
    facts = f"{duration(seconds)} at an assumed {rate:g} GB/s, and the timeout is {duration(limit)}"
    return _judge(facts, problems)


def _on_written(config: Config) -> Result:
    program = config.checkpoint.on_written[0]
    if found := shutil.which(program):
        return Result("ok", f"it runs {found}")
    return Result("warn", f"there is no program {program} here; give each word as a list's item")
