"""`in_place`: a survivor of a failure leaves its step, and calls the training function again.

A new process calls the same function, so survivors and replacements make the same collectives, and
any mix of them works. Nothing is raised into a thread from outside. The process groups are aborted,
so a survivor leaves at its next collective or its next call on the Worker. One that does neither
in time is killed and forked, as is one that fails to tidy up.
"""

import functools
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch.distributed as dist

from slurmft.errors import InputError
from slurmft.protocol.messages import Failed
from slurmft.worker import groups, link
from slurmft.worker.failures import describe, show
from slurmft.worker.guards import introspection
from slurmft.worker.runtime import runtime_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
HALT_SECONDS = 0.25  # After a death, the order to leave comes sooner than this.


def in_place(train: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Has the survivors of a failure keep their process, and call `train` again.

    `train` calls `init_process_group`, does all else that involves other ranks, and enters a
    Worker. A model and optimizer that it keeps from one call to the next are restored where they
    are. Outside `slurmft run` this changes nothing.
    """

    @functools.wraps(train)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        agent = link.current
        if agent is None or agent.in_place:
            return train(*args, **kwargs)
        if dist.is_initialized() or agent.in_use:
            raise InputError(
                f"init_process_group was called before {train.__name__}(), which is marked "
                "slurmft.in_place: call it inside that function, which is what a survivor repeats"
            )
        agent.in_place, excepthook = True, sys.excepthook
        try:
            while True:
                try:
                    agent.check()
                    result = train(*args, **kwargs)
                    agent.stop_reentering()
                    return result
                except link.Interrupted:
                    pass
                except Exception as error:
                    if not agent.reentrant or not _is_victim(agent, error):
                        raise
                sys.excepthook = excepthook  # Each init_process_group wraps it once more.
                _await_next_generation(agent)
        finally:
            agent.in_place = False
            agent.set_reentrant(False)

    return call


def _is_victim(agent: link.Link, error: Exception) -> bool:
    """Reports that another rank is gone. A rank whose own code has failed is not kept."""
    if agent.leaving.is_set():
        return True  # An abort may cause any error. A real one will come again.
    if (failure := describe(error)).communication:
        show(failure)
        agent.send(Failed(agent.generation, failure))
        agent.abort()
        if not agent.leaving.wait(HALT_SECONDS):
            groups.hang_up()  # The ranks that wait for this one notice, as if it had exited.
    return failure.communication


def _await_next_generation(agent: link.Link) -> None:
    agent.leaving.wait()
    try:
        agent.abort()
        runtime_of(agent).start_over()
        groups.destroy()
        gc.collect()  # A model that the function builds anew must not be held twice.
    except Exception:  # A sticky CUDA error ends here, and so does a name that torch has lost.
        print("slurmft: this process cannot be kept:", traceback.format_exc(), file=sys.stderr)
        sys.stderr.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    order = agent.await_rejoin()
    groups.hang_up()  # By now every other rank has left its step, or has been killed.
    os.environ.update(order.env)
    introspection.forget_past()
    print(f"slurmft: generation {order.generation}, pid {os.getpid()}, in place", flush=True)
    agent.watch_rendezvous()
