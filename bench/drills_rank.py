"""One rank of drills.py: the built-in trainer, with each fire drill moved to a phase of its step.

The argument is a JSON object that gives the phase for each step that has a drill. For "recovery",
another rank is killed at the end of that step, and the drill strikes just before the restore.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from slurmft import Config
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.config.faults import parse_fault
from slurmft.train import loop, model
from slurmft.worker.drills.drills import Drills
from slurmft.worker.drills.fault_injection import flip_parameter
from slurmft.worker.runtime import Runtime

PHASES = {int(step): phase for step, phase in json.loads(sys.argv[1]).items()}
CONFIG = Config.load(os.environ["SLURMFT_CONFIG"])
FAULTS = {fault.step: fault for fault in map(parse_fault, CONFIG.faults)}
KILLS = ("kill-worker", "kill-host", "hang")
cause_early, cause_late, resume = Drills.before, Drills.after, Runtime.resume
waiting: dict[str, Callable[[], None]] = {}  # the drill of the step in hand, by its phase
states: list[dict[str, Any]] = []


def generation() -> int:
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def shards() -> dict[str, Any]:
    """During a pass the model holds FSDP's gathered copies, and not the weights that last."""
    groups = states[-1]["optimizer"].param_groups
    return {"model": torch.nn.ParameterList(p for group in groups for p in group["params"])}


def cause(drills: Drills, step: int, batch: int) -> None:
    cause_early(drills, states[-1] if FAULTS[step].kind == "slow" else shards(), step, batch, ())
    cause_late(drills, step)


def first_visit(step: int) -> Path:
    """Holds the generation that first came to the step, and the batch that the step then had."""
    return Path(CONFIG.run.dir, "faults", f"first-visit-{step}")


def is_first_visit(step: int) -> bool:
    return PHASES.get(step) == "recovery" and read(step)[0] == generation()


def read(step: int) -> list[int]:
    return list(map(int, os.readlink(first_visit(step)).split()))


def before(drills: Drills, state: dict[str, Any], step: int, batch: int, injected: Any) -> None:
    waiting.clear()
    if PHASES.get(step) == "recovery":
        first_visit(step).parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            first_visit(step).symlink_to(f"{generation()} {batch}")
    if PHASES.get(step, "recovery") != "recovery":
        waiting[PHASES[step]] = partial(cause, drills, step, batch)
    elif not is_first_visit(step):
        cause_early(drills, state, step, batch, injected)


def after(drills: Drills, step: int) -> None:
    if is_first_visit(step) and int(os.environ["RANK"]) == FAULTS[step].rank ^ 2:
        os.kill(os.getpid(), signal.SIGKILL)


def strike_and_resume(runtime: Runtime) -> None:
    waiting.clear()
    for step, fault in FAULTS.items():
        if first_visit(step).is_symlink() and read(step)[0] == generation() - 1:
            if fault.kind != "flip":
                cause(runtime.drills, step, read(step)[1])
            else:  # The restore mends this one. The drill itself comes in the next step.
                flip_parameter(shards())
    resume(runtime)


def reach(phase: str) -> None:
    waiting.pop(phase, lambda: None)()


def precede(owner: Any, name: str, action: Callable[..., None]) -> None:
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, call)


def take(*args: Any, original: Any = Snapshotter.take, **kwargs: Any) -> Any:
    """Wrong numbers come after the checks and before the copy, and the rest before it is sealed."""
    if not any(call.args[1] in STOPPING for call in waiting.values()):
        reach("snapshot")
    snapshot = original(*args, **kwargs)
    reach("snapshot")
    return snapshot


STOPPING = {step for step, fault in FAULTS.items() if fault.kind in KILLS}
Drills.before, Drills.after = before, after
Runtime.resume, Snapshotter.take = strike_and_resume, take
precede(loop.Worker, "__init__", lambda _, state: states.append(state))
precede(loop, "batch_at", lambda *_: reach("data"))
precede(model.Stage, "forward", lambda *_: reach("forward"))
precede(torch.autograd, "backward", lambda *_: reach("backward"))
precede(loop.ShardedAdamW, "zero_grad", lambda *_: reach("optimizer"))  # just after the update
loop.main(CONFIG)
