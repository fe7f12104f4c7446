"""One rank of recovery.py: the built-in trainer's own loop, telling the benchmark where it is.

Under `slurmft run` the loop keeps its Worker. Under the others a peer's checkpoints take its place.
"""

import gc
import itertools
import json
import os
import signal
import socket
import threading
from functools import partial

HANG_SIGNAL = signal.SIGWINCH  # which none of the launchers uses


def tell(event: str, **details: float) -> None:
    message = {"event": event, "rank": int(os.environ["RANK"]), "pid": os.getpid(), **details}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bench:
        bench.sendto(json.dumps(message).encode(), os.environ["BENCH_SOCKET"])


def main() -> None:
    launcher, agent = os.environ["BENCH_LAUNCHER"], os.environ.get("SLURMFT_AGENT_PID")
    launch = partial(tell, "launch", agent=int(agent or os.environ["BENCH_HOST"]))
    launch()
    gc.disable()  # as the loop does anyway; this early, it shortens the imports
    signal.signal(HANG_SIGNAL, lambda *_: threading.Event().wait())
    from slurmft.train import loop

    if os.environ["BENCH_WORKLOAD"] == "transformers":
        from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401
    if launcher == "slurmft":
        base, connect = loop.Worker, loop.connect
    else:
        import recovery_peers as peers

        base = peers.LmWorker if launcher == "lm_resiliency" else peers.DcpWorker
        connect = peers.connect
    tell("imports")

    class Worker(base):
        def __enter__(self):
            tell("build")
            super().__enter__()
            tell("restore", step=self.step)
            return self

        def report(self, **scalars):
            super().report(**scalars)
            if "loss" in scalars:
                tell("step", step=self.step + 1, loss=float(scalars["loss"]))

    calls = itertools.count()

    def connect_and_tell(config):
        if next(calls) or launcher == "inprocess":  # A process that is kept begins a new life here.
            launch()
            tell("imports")
        mesh = connect(config)
        tell("connect")
        return mesh

    loop.Worker, loop.connect = Worker, connect_and_tell
    config = loop.Config.load(os.environ["SLURMFT_CONFIG"])
    if launcher == "inprocess":
        peers.restart_in_process(lambda: loop.main(config), config)
    else:
        loop.main(config)


if __name__ == "__main__":
    main()
