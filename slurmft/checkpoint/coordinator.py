"""How the ranks of a torch.distributed job agree, with no controller and no collective.

A collective from a background thread can deadlock with the trainer's own. So ranks talk through
the job's key-value store, on a connection of their own: each posts a message, and rank 0 answers.
"""

import functools
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
import torch.distributed as dist

from slurmft import errors
from slurmft.errors import Error

PATIENCE_SECONDS = 1800.0
"""How long a blocked caller waits for other ranks. Background work waits without limit."""
GRACE_SECONDS = 30.0
"""How long a process that is ending waits for them."""

M = TypeVar("M")
A = TypeVar("A")

_KINDS = (
    errors.MismatchError,
    errors.OwnershipError,
    errors.InputError,
    errors.CorruptError,
    errors.StoreError,
    Error,
)


class _Outcome(msgspec.Struct, array_like=True):
    value: Any = None
    error_kind: int | None = None
    error: str = ""


class Coordinator:
    """Owns a connection to the job's key-value store, and the count of rounds on it.

    All ranks must make the same calls in the same order, from one thread at a time.
    """

    def __init__(self) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        self.patience_seconds: float | None = PATIENCE_SECONDS
        self._round = 0
        self._broken: Error | None = None
        if self.size > 1:
            # This reference keeps the server up if the group is destroyed before the last save.
            self._shared = cast(Any, dist.group.WORLD).get_group_store()
            self._store: Any = dist.PrefixStore("slurmft", self._shared.clone())
            self._store = dist.PrefixStore(self._rendezvous(), self._store)

    def agree(
        self,
        work: Callable[[], M],
        message_type: Any,
        decide: Callable[[list[M]], A],
        answer_type: Any,
    ) -> A:
        """Every rank does `work`, rank 0 `decide`s on the results, and all get its answer.

        An error in either is raised on every rank.
        """
        if self.size == 1:
            return decide([work()])
        if self._broken:
            raise self._broken
        raised: list[Exception] = []

        def attempt(action: Callable[[], Any], prefix: str) -> bytes:
            try:
                return msgspec.msgpack.encode(_Outcome(action()))
            except Exception as error:
                raised.append(error)
                kind = next((i for i, k in enumerate(_KINDS) if isinstance(error, k)), -1)
                text = str(error) if kind >= 0 else repr(error)
                return msgspec.msgpack.encode(_Outcome(None, kind, prefix + text))

        def answer(messages: list[bytes]) -> bytes:
            return attempt(lambda: decide([_open(m, message_type) for m in messages]), "")

        message = attempt(work, f"rank {self.rank}: ")
        try:
            reply = self._exchange(message, answer)
        except (Error, RuntimeError) as error:  # The store's own errors are RuntimeErrors.
            self._broken = Error(f"rank {self.rank} has lost touch with the others: {error}")
            raise self._broken from error
        try:
            result: A = _open(reply, answer_type)
        except Error as error:
            raise error from (raised[0] if raised else None)
        return result

    def ask(self, question: Callable[[], A], answer_type: Any) -> A:
        """Rank 0 calls `question`, and all ranks get its answer."""
        return self.agree(lambda: None, None, lambda _: question(), answer_type)

    def leave(self) -> None:
        if self.size == 1:
            return
        try:
            self._store.add("left", 1)
            if self.rank == 0 and not self._broken:  # Its process may be the store's server.
                self.patience_seconds = GRACE_SECONDS
                self._poll(lambda: self._store.add("left", 0) == self.size)
        except (Error, RuntimeError):
            pass  # The other ranks have either seen this one leave, or are gone.

    def _rendezvous(self) -> str:
        """Agrees on a fresh prefix for keys, since a killed attempt may have left its own."""
        store, nonce = self._store, secrets.token_hex(16)
        if self.rank:
            store.set(f"hello/{self.rank}", nonce)
            self._poll(lambda: store.check([f"welcome/{nonce}"]))
            name: str = store.get(f"welcome/{nonce}").decode()
            store.delete_key(f"welcome/{nonce}")
            store.add(f"{name}/joined", 1)
            return name
        welcomed: set[bytes] = set()

        def everyone_joined() -> bool:
            if store.check(hellos):
                for hello in set(store.multi_get(hellos)) - welcomed:
                    welcomed.add(hello)
                    store.set(f"welcome/{hello.decode()}", nonce)
            return bool(store.add(f"{nonce}/joined", 0) == self.size - 1)

        hellos = [f"hello/{rank}" for rank in range(1, self.size)]
        self._poll(everyone_joined)
        return nonce

    def _exchange(self, message: bytes, answer: Callable[[list[bytes]], bytes]) -> bytes:
        store = self._store
        self._round += 1
        if self.rank:
            store.set(f"{self._round}/{self.rank}", message)
            self._poll(functools.partial(self._arrived, [f"{self._round}"]))
            return bytes(store.get(f"{self._round}"))
        keys = [f"{self._round}/{rank}" for rank in range(1, self.size)]
        self._poll(functools.partial(self._arrived, keys))
        reply = answer([message, *store.multi_get(keys)])
        store.set(f"{self._round}", reply)
        for key in (*keys, f"{self._round - 1}"):
            store.delete_key(key)
        return reply

    def _arrived(self, keys: list[str]) -> bool:
        if self._store.check(keys):
            return True
        if self._store.check(["left"]) and not self._store.check(keys):
            raise Error("another rank has closed its Checkpointer")
        return False

    def _poll(self, ready: Callable[[], bool]) -> None:
        """Polls, since the store's own wait cannot be cut short. Larger jobs poll less often."""
        since, pause = time.monotonic(), 0.0002
        while not ready():
            limit = self.patience_seconds if threading.main_thread().is_alive() else GRACE_SECONDS
            if limit is None:
                since = time.monotonic()
            elif time.monotonic() - since > limit:
                raise Error(
                    f"waited {limit:.0f} s for the other ranks: every rank must make the same "
                    "calls on a Checkpointer"
                )
            time.sleep(pause)
            pause = min(1.5 * pause, 0.02 + 0.0002 * self.size)


def _open(encoded: bytes, type: Any) -> Any:
    outcome = msgspec.msgpack.decode(encoded, type=_Outcome)
    if outcome.error_kind is not None:
        raise _KINDS[outcome.error_kind](outcome.error)
    return msgspec.convert(outcome.value, type)
