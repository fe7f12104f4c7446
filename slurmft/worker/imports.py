"""Learns which installed packages a script imports, so that a zygote can import them in advance.

An import is moved ahead only where that can make no difference, and three parties check it:

- `Learner`, in rank 0's first process, watches each import. It must read no variable that the
  rank or the script has set, and change nothing but its own modules.
- `Held.add`, in the zygote, tries the import in a throwaway child. It must give the values that it
  gave in the script, patch nothing, and leave no thread, open file or CUDA.
- `Held.serve`, in each later worker, hides the modules until the script asks for them, and then
  checks that they would have found the same variables and settings.
"""

import importlib
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from slurmft.system.orphans import die_with
from slurmft.worker import import_effects as effects
from slurmft.worker.import_effects import Effects

# Every import statement, and import_module, calls this function of the import system's.
_SYSTEM: Any = sys.modules["_frozen_importlib"]
_HOOK = "_find_and_load"
MAX_FAILED_TRIALS = 8  # Every import that needs an unfit one would pay for it again.


class Import(Struct):
    name: str
    digests: dict[str, str]
    settings: dict[str, Any]
    problem: str  # why it cannot be held, if the first start has shown that


class Environment:
    """Owns the zygote's variables and the names of the rank's own, to tell who has set what."""

    def __init__(self, rank_variables: Collection[str]) -> None:
        self._inherited, self._of_rank = dict(os.environ), set(rank_variables)

    def problem_for(self, found: Effects) -> str:
        """Names the variables that the import may have read, and that are not the zygote's."""
        now = dict(os.environ)
        changed = {name for name, _ in now.items() ^ self._inherited.items()} - self._of_rank
        read = found.reads.keys() & (changed | self._of_rank)
        names = sorted(read | changed if found.is_native else read)
        return f"it may depend on {', '.join(names[:5])}" if names else ""


class Learner:
    """Owns the import hook of one process, and the list of the imports that it has seen."""

    def __init__(self, environment: Environment) -> None:
        self.imports: list[Import] = []
        self._environment = environment
        self._busy, self._ended_at, self._pid = False, time.monotonic(), os.getpid()
        self._load = getattr(_SYSTEM, _HOOK)
        setattr(_SYSTEM, _HOOK, self._on_import)

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._busy else time.monotonic() - self._ended_at

    def stop(self) -> None:
        setattr(_SYSTEM, _HOOK, self._load)

    def _on_import(self, name: str, importer: object) -> Any:
        is_main = threading.current_thread() is threading.main_thread() and os.getpid() == self._pid
        if self._busy or not is_main or name in sys.modules or not _is_installed(name):
            return self._load(name, importer)
        self._busy, loaded = True, []
        try:
            settings = effects.settings()
            found = effects.observe(
                lambda: loaded.append(self._load(name, importer)), effects.script_state
            )
            problem = self._environment.problem_for(found) or _problem_with(found)
            self.imports.append(Import(name, {} if problem else found.digests(), settings, problem))
        finally:
            self._busy, self._ended_at = False, time.monotonic()
        return loaded[0]


class Held:
    """Owns the modules that were imported in advance, until the script asks for them."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Import, Effects]] = []
        self._bindings: dict[str, tuple[dict[str, Any], str]] = {}  # each one's name in its package
        self._lock = threading.RLock()
        self._failed_trials = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, wanted: Import) -> None:
        """Imports a module if a trial shows it to be fit. This process must have one thread."""
        if wanted.name in sys.modules:
            return
        if wanted.problem:
            _explain(wanted.name, wanted.problem)
        elif self._failed_trials < MAX_FAILED_TRIALS:
            if passes_in_a_child(lambda: _try(wanted)):
                found = effects.observe(lambda: importlib.import_module(wanted.name), dict)
                self._waiting.append((wanted, found))
            else:
                self._failed_trials += 1

    def hide(self) -> None:
        for _, found in self._waiting:
            for name, module in found.modules.items():
                package, _, attribute = name.rpartition(".")
                if package in sys.modules and package not in found.modules:
                    names = object.__getattribute__(sys.modules[package], "__dict__")
                    if names.get(attribute) is module:
                        self._bindings[name] = (names, attribute)
        for names, attribute in self._bindings.values():
            del names[attribute]
        for name in self._names():
            sys.modules.pop(name, None)

    def serve(self, environment: Environment, on_refusal: Callable[[], None]) -> None:
        """Answers this process's imports with the hidden modules, for as long as they are valid."""
        load, hidden = getattr(_SYSTEM, _HOOK), set(self._names())

        def on_import(name: str, importer: object) -> Any:
            with self._lock:
                # A module may use those that came before it, so they are shown in their order.
                while name in hidden and name not in sys.modules and self._waiting:
                    wanted, found = self._waiting.pop(0)
                    if problem := _misfit(wanted, found, environment):
                        _explain(wanted.name, problem)
                        self._waiting.clear()
                        on_refusal()
                    else:
                        self._show(found)
                        hidden.difference_update(found.modules)
                if not self._waiting:
                    setattr(_SYSTEM, _HOOK, load)
            return load(name, importer)

        setattr(_SYSTEM, _HOOK, on_import)

    def _show(self, found: Effects) -> None:
        for name, module in found.modules.items():
            sys.modules[name] = module
            if binding := self._bindings.get(name):
                binding[0][binding[1]] = module

    def _names(self) -> Iterator[str]:
        return (name for _, found in self._waiting for name in found.modules)


def passes_in_a_child(trial: Callable[[], bool]) -> bool:
    """Whatever the trial does to its process, this one stays as it is."""
    parent = os.getpid()
    if (pid := os.fork()) == 0:
        passed = False
        try:
            die_with(parent)
            passed = trial()
        finally:
            os._exit(0 if passed else 1)
    return os.waitpid(pid, 0)[1] == 0


def _try(wanted: Import) -> bool:
    def state() -> dict[str, object]:
        return effects.script_state() | effects.unforkable_state() | effects.bindings()

    try:
        found = effects.observe(lambda: importlib.import_module(wanted.name), state)
        problem = _problem_with(found)
    except Exception as error:
        problem = f"it raises {type(error).__name__} outside the script"
    if not problem and (unlike := found.digests().items() ^ wanted.digests.items()):
        problem = f"{min(unlike)[0]} holds other values outside the script"
    if problem:
        _explain(wanted.name, problem)
    return not problem


def _problem_with(found: Effects) -> str:
    if found.changes:
        return f"it changes {', '.join(found.changes[:5])}"
    own = [file for file in found.files if os.path.isabs(file) and not effects.is_installed(file)]
    return f"it loads {own[0]}, which is not installed" if own else ""


def _misfit(wanted: Import, found: Effects, environment: Environment) -> str:
    if problem := environment.problem_for(found):
        return problem
    if effects.settings() != wanted.settings:
        return "torch's settings are not those of the first start"
    taken = found.modules.keys() & sys.modules.keys()
    return f"the script has its own {min(taken)}" if taken else ""


def _is_installed(name: str) -> bool:
    top = name.partition(".")[0]
    with suppress(ValueError, ImportError):
        if spec := importlib.util.find_spec(top):
            places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
            return all(p in ("built-in", "frozen") or effects.is_installed(p) for p in places)
    return False


def _explain(name: str, problem: str) -> None:
    print(f"slurmft: each worker imports {name} for itself, since {problem}", flush=True)
