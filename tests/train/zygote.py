"""Imports the trainer once, then forks the ranks of each job that it reads from stdin.

A job is a line of JSON. The real loop runs, with a `Worker` that writes down what it is shown.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.utils.serialization  # for the torch.save below, which the trainer never calls
from torch.distributed.tensor import DTensor

from slurmft import Config
from slurmft.train import loop


class Recorder:
    def __init__(self, job, rank, state):
        self.job, self.rank = job, rank
        self.model, self.optimizer = state["model"], state["optimizer"]
        self.reports, self.done = [], 0
        self.optimizer.register_step_pre_hook(self.before_optimizer)

    def __enter__(self):
        if self.job.get("restore"):
            saved = torch.load(Path(self.job["restore"], f"{self.rank}.saved"))
            self.done = saved["step"]
            for name, parameter in self.model.named_parameters():
                parameter.detach().to_local().copy_(saved["model"][name])
                moments = self.optimizer.state[parameter]
                moments["step"] = saved["optimizer"][f"{name}.step"]
                for kind in ("exp_avg", "exp_avg_sq"):
                    moments[kind] = torch.zeros_like(parameter)
                    moments[kind].to_local().copy_(saved["optimizer"][f"{name}.{kind}"])
        self.step = self.done
        self.named = dict(self.model.named_parameters())
        if self.job.get("weights"):
            self.save("initial", {n: p.detach().full_tensor() for n, p in self.named.items()})
        return self

    def steps(self, total):
        for step in range(self.done + 1, total + 1):
            self.batch_index = step - 1 + self.job.get("skip", 0)
            self.reports.append({"step": step})
            self.before = self.state()
            with Collectives() as self.collectives:
                yield step
            now = dict(self.model.named_parameters())
            assert all(now[name] is parameter for name, parameter in self.named.items())
            if step == self.job.get("save"):
                self.save("saved", {"step": step, **self.state()})

    def batch_index_of(self, step):
        return step - 1 + self.job.get("skip", 0)

    def config_at(self, config, step):
        return config

    def expect_shift(self):
        self.report(expected_shift=1)

    def section(self, name, seconds=None):
        return contextlib.nullcontext()

    def fetch(self, read):
        return read(self.batch_index)

    def report(self, data_wait_ms=None, **scalars):
        self.reports[-1].update({name: float(value) for name, value in scalars.items()})

    def state(self):
        def local(tensor):
            return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()

        return {
            "model": {name: local(parameter) for name, parameter in self.named.items()},
            "optimizer": {
                f"{name}.{kind}": local(value)
                for name, parameter in self.named.items()
                for kind, value in self.optimizer.state.get(parameter, {}).items()
            },
        }

    def before_optimizer(self, *_):
        """In every job: nothing that a lazy snapshot reads has changed, and all of it is fp32."""
        for part, tensors in self.state().items():
            assert tensors.keys() == self.before[part].keys()
            assert all(torch.equal(t, self.before[part][name]) for name, t in tensors.items())
        for parameter in self.named.values():
            assert parameter.dtype == parameter.grad.dtype == torch.float32
        if self.job.get("gradients"):
            self.save("gradients", {n: p.grad.full_tensor() for n, p in self.named.items()})

    def save(self, kind, value):
        torch.save(value, Path(self.job["out"], f"{self.rank}.{kind}"))

    def __exit__(self, kind, *_):
        if kind is None:
            device = next(iter(self.named.values())).device
            groups = dist.distributed_c10d._world.pg_map
            facts = {
                "reports": self.reports,
                "names": list(self.model.state_dict()),
                "device": device.type,
                "collectives": self.collectives.calls,
                "timeouts": [g._get_backend(device).options._timeout.seconds for g in groups],
                "imported": sorted(set(sys.modules) - AT_FORK),
            }
            Path(self.job["out"], f"{self.rank}.json").write_text(json.dumps(facts))


class Collectives:
    """Lists FSDP's all-gathers and reduce-scatters, each with its data type."""

    def __enter__(self):
        from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp

        self.calls = []
        classes = {"gather": fsdp.DefaultAllGather, "reduce": fsdp.DefaultReduceScatter}
        self.originals = {cls: cls.__call__ for cls in classes.values()}
        for name, cls in classes.items():
            cls.__call__ = self.counted(name, cls.__call__)
        return self

    def counted(self, name, call):
        def wrapper(comm, output_tensor, *args, **kwargs):
            self.calls.append(f"{name} {output_tensor.dtype}")
            return call(comm, output_tensor, *args, **kwargs)

        return wrapper

    def __exit__(self, *_):
        for cls, call in self.originals.items():
            cls.__call__ = call


def run_rank(job, config, rank, port):
    os.dup2(2, 1)
    signal.alarm(job.get("limit_seconds", 300))  # a rank that hangs must not outlive the tests
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(config.parallel.world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    loop.Worker = lambda state, lazy: Recorder(job, rank, state)
    try:
        loop.main(config)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def run(job):
    config = Config.load("demo", *job["overrides"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = range(config.parallel.world_size)
    alive = {os.fork() or run_rank(job, config, rank, port) for rank in ranks}
    ok = True
    while alive:
        pid, status = os.wait()
        alive.remove(pid)
        if status and ok:
            ok = False
            for other in alive:
                os.kill(other, signal.SIGKILL)
    return ok


if __name__ == "__main__":
    AT_FORK = set(sys.modules)
    threads = len(os.listdir("/proc/self/task"))
    print(json.dumps({"threads": threads, "cuda": torch.cuda.is_initialized()}), flush=True)
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)
