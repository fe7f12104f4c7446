"""Decides whether each step is kept, on another thread if that has to wait for a GPU.

Training then runs one step ahead of its verdicts, as the host does of the GPU. A step that is not
kept is never reported and its snapshot is never sealed, and the step after it is dropped unseen.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

_KEPT, _DROPPED = Future[bool](), Future[bool]()
_KEPT.set_result(True)
_DROPPED.set_result(False)


class Verdicts:
    """Owns the verdict on the last step, and the thread that gives the late ones."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], bool], Future[bool]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="slurmft_verdicts", daemon=True)
        self.last = _KEPT

    def give(self, decide: Callable[[], bool], late: bool) -> None:
        """`decide` reports the step or raises the alarm, and returns whether the step is kept."""
        if not late:
            self.last = _KEPT if decide() else _DROPPED
            return
        if self._thread.ident is None:
            self._thread.start()
        self.last = Future()
        self._jobs.put((decide, self.last))

    def start_over(self) -> None:
        """Waits for the last verdict, so that it cannot be sent into the next generation."""
        self.last.exception()
        self.last = _KEPT

    def _serve(self) -> None:
        while True:
            decide, verdict = self._jobs.get()
            try:
                verdict.set_result(decide())
            except Exception as error:
                verdict.set_exception(error)  # The next step raises it in the training thread.
