"""Whose a store is, and which one writer may change it.

A writer creates the next numbered claim, which only one can do, and then deletes the older ones.
It looks for its own claim before each change. So one read tells it both that nobody has taken over
and that the store is still there. No lock or clock is needed, and a dead writer holds nobody up.
"""

import re
import secrets
import shlex
import socket
import time
from typing import Literal, NamedTuple

from slurmft.checkpoint import document
from slurmft.checkpoint.store import Store, read_twice
from slurmft.errors import CorruptError, OwnershipError, StoreError

Kind = Literal["run", "checkpointer", "released"]
_KEY = re.compile(r"claims/(\d{6,})\.json")
Token = tuple[int, str]  # A claim's number and nonce, which each process of its writer holds.


class Claim(document.Document, frozen=True):
    kind: Kind
    run_id: str
    run_dir: str
    host: str
    created_at: float
    nonce: str

    def __str__(self) -> str:
        if self.kind == "run":
            return f"run {self.run_id} in {self.run_dir}"
        who = "a Checkpointer" if self.kind == "checkpointer" else "`slurmft ckpt release`"
        return f"{who} on {self.host}"


class Standing(NamedTuple):
    """A store's newest claim. It is None if there is none, with number 0, or if it is damaged."""

    number: int
    claim: Claim | None


UNCLAIMED = Standing(0, None)


def new(kind: Kind, run_id: str = "", run_dir: str = "", nonce: str = "") -> Claim:
    host, nonce = socket.gethostname(), nonce or secrets.token_hex(8)
    return Claim(document.VERSION, kind, run_id, run_dir, host, time.time(), nonce)


def standing(store: Store) -> Standing:
    while number := max(_numbers(store), default=0):
        try:
            return Standing(number, _read(store, number))
        except CorruptError:
            if number == max(_numbers(store), default=0):  # Otherwise a newer one has replaced it.
                return Standing(number, None)
    return UNCLAIMED


def take(store: Store, claim: Claim, after: int) -> Token:
    """Makes `claim` the successor of claim number `after`. Safe to repeat with the same claim."""
    token = after + 1, claim.nonce
    store.create()
    is_ours = store.put(_key(after + 1), document.encode(claim), exclusive=True)
    numbers = _numbers(store)
    if is_ours:  # If it came too late, this deletes it too.
        store.delete(_key(number) for number in numbers if number < max(numbers))
    check(store, token)
    return token


def check(store: Store, token: Token) -> None:
    """Raises OwnershipError if another writer has the store, and StoreError if nobody has."""
    number, nonce = token
    try:
        if _read(store, number).nonce == nonce:
            return
    except CorruptError:
        pass
    found = standing(store)
    if found.claim and found.claim.nonce != nonce:
        raise OwnershipError(
            f"{store.uri} has been taken over by {found.claim}, so nothing more is written to it "
            "from here: give each job a place of its own"
        )
    if not found.claim:
        raise StoreError(
            f"{store.uri} has been unmounted, moved or emptied, since {_key(number)} is "
            f"{'damaged' if found.number else 'missing'}: put it back. If a live run's store is "
            "gone for good, `slurmft ckpt recreate RUN` gives it an empty one"
        )


def recreate(store: Store, claim: Claim, number: int) -> None:
    """Puts a lost claim back, for a person who knows that the store will not return."""
    store.create()
    store.put(_key(number), document.encode(claim))


def refusal(uri: str, owner: object, instead: str) -> OwnershipError:
    return OwnershipError(
        f"{uri} belongs to {owner}. To start from its weights and leave it as it is, {instead}. "
        f"To take it over, which ends any job that writes to it, first run `slurmft ckpt release "
        f"{shlex.quote(uri)}`"
    )


def _key(number: int) -> str:
    return f"claims/{number:06d}.json"


def _numbers(store: Store) -> list[int]:
    matches = (_KEY.fullmatch(entry.key) for entry in store.list("claims/"))
    return sorted(int(match[1]) for match in matches if match)


def _read(store: Store, number: int) -> Claim:
    key = _key(number)
    return read_twice(lambda: document.decode(store.get(key), Claim, store.uri_of(key)))
