"""Holds a script's imports: a zygote runs the script itself, and pauses after one of them.

A worker that is forked there goes on from that very line. Nothing is reordered, so it makes no
difference what the imports do to each other or to the script's settings. What matters is that all
before the pause would have been the same in any rank, and survives a fork. Trials in throwaway
children find the last import for which that holds:

- The user's own code has run only its `preamble`.
- Nothing has used a variable of the rank's, drawn a random number or set a signal's handler.
- There is no new thread, open file or CUDA.
- The imported modules hold the same values in two processes.
"""

import builtins
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, NoReturn

import msgspec

from slurmft.system.memfd import memfd_create
from slurmft.system.orphans import die_with
from slurmft.worker import import_effects as effects
from slurmft.worker import preamble, sources
from slurmft.worker.rank_variables import RankVariables

# Every import statement, and import_module, calls this function of the import system's.
_SYSTEM: Any = sys.modules["_frozen_importlib"]
_HOOK = "_find_and_load"
_STOP = "slurmft_end_of_preamble"


class Import(msgspec.Struct):
    name: str
    digests: dict[str, str]  # of the modules that it has loaded


def find_fit(run_script: Callable[[], None], variables: RankVariables) -> list[str]:
    """The imports that may be done before a fork, in order. It says why there are no more."""
    first, reason = _trial(run_script, variables, sys.maxsize)
    second = _trial(run_script, variables, len(first))[0] if first else []
    fit = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            unlike = min(one.digests.items() ^ other.digests.items(), default=[one.name])[0]
            reason = f"{unlike} holds other values in each process"
            break
        fit.append(one.name)
    place = f"after its import of {fit[-1]}" if fit else "at the start"
    print(f"slurmft: new workers begin the script {place}, since then {reason}", flush=True)
    return fit


def pause_after(fit: list[str], pause: Callable[[], None]) -> None:
    """Has the script that runs next call `pause` after these imports."""
    left = fit[::-1]

    def on_imported(name: str) -> None:
        if name != left.pop():
            os._exit(1)  # It has taken another way than in the trials.
        if not left:
            hook.remove()
            pause()

    hook = _Hook(on_imported)


class _Hook:
    """Owns a hook that is called after each import of installed code, but not inside another."""

    def __init__(self, on_imported: Callable[[str], None]) -> None:
        self.in_library = False
        self._on_imported, self._load = on_imported, getattr(_SYSTEM, _HOOK)
        setattr(_SYSTEM, _HOOK, self._find_and_load)

    def remove(self) -> None:
        setattr(_SYSTEM, _HOOK, self._load)

    def _find_and_load(self, name: str, importer: object) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        if self.in_library or not is_main or name in sys.modules or not effects.is_library(name):
            return self._load(name, importer)
        self.in_library = True
        try:
            module = self._load(name, importer)
        finally:
            self.in_library = False
        self._on_imported(name)
        return module


def _trial(
    run_script: Callable[[], None], variables: RankVariables, most: int
) -> tuple[list[Import], str]:
    """Returns the fit imports, and why they end. This process must have one thread."""
    parent = os.getpid()
    with open(memfd_create("slurmft-trial"), "w+b", buffering=0) as report:
        if (pid := os.fork()) == 0:
            try:
                die_with(parent)
                _Trial(variables, most, lambda part: report.write(_ENCODER.encode_lines([part])))
                run_script()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        report.seek(0)
        found = _DECODER.decode_lines(report.read())
    reason = found.pop() if found and isinstance(found[-1], str) else "it ends or fails"
    return found, reason


_ENCODER, _DECODER = msgspec.json.Encoder(), msgspec.json.Decoder[Any](Import | str)


class _Trial:
    """Owns the process that it is made in: it reports each fit import, and ends the process."""

    def __init__(
        self, variables: RankVariables, most: int, report: Callable[[Import | str], object]
    ) -> None:
        self._variables, self._left, self._report = variables, most, report
        self._hook, self._known = _Hook(self._on_imported), set(sys.modules)
        self._preambles: set[CodeType] = set()
        self._start = effects.process_state()
        variables.watch_python()
        setattr(builtins, _STOP, lambda path, line: self._end(f"it runs {path}:{line}"))
        self._cut_user_code()
        sys.addaudithook(self._on_audit)

    def _cut_user_code(self) -> None:
        get_code, to_code = SourceFileLoader.get_code, SourceFileLoader.source_to_code

        def uncached_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if self._hook.in_library:
                return get_code(loader, name)
            return cut_code(loader, sources.read(loader), loader.path)

        def cut_code(loader: SourceFileLoader, data: Any, path: str, **options: Any) -> CodeType:
            if self._hook.in_library:
                return to_code(loader, data, path, **options)
            self._preambles.add(code := to_code(loader, preamble.cut(data, path, _STOP), path))
            return code

        SourceFileLoader.get_code = uncached_code  # type: ignore[method-assign, assignment]
        SourceFileLoader.source_to_code = cut_code  # type: ignore[method-assign, assignment]

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Stops before any of the user's code that has not been cut, such as an archive's."""
        if event == "exec" and isinstance(code := arguments[0], CodeType):
            path = code.co_filename
            is_generated = not os.path.isabs(path) and not path.endswith(".py")
            is_allowed = self._hook.in_library and effects.is_library_file(path)
            if not (is_generated or is_allowed or code in self._preambles):
                self._end(f"it loads {path}")

    def _on_imported(self, name: str) -> None:
        self._hook.in_library = True  # The checks may import, too.
        now = effects.process_state()
        if changed := [what for what, value in now.items() if value != self._start[what]]:
            self._end(f"{name} changes {', '.join(changed)}")
        if used := self._variables.used():
            self._end(f"it uses {', '.join(used[:5])}, in or before {name}")
        new = {key: module for key, module in sys.modules.copy().items() if key not in self._known}
        self._report(Import(name, effects.digests(new)))
        self._known.update(new)
        self._hook.in_library, self._left = False, self._left - 1
        if not self._left:
            self._end("")

    def _end(self, reason: str) -> NoReturn:
        with suppress(OSError):
            self._report(reason)
        os._exit(0)
