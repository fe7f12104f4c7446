"""Relays, and logs of a bounded size."""

import os
import re
import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from slurmft.launcher.echo import echoing
from slurmft.system import output
from tests.support import wait_for


def numbered(first, last):
    return b"".join(b"line %d\n" % number for number in range(first, last))


class Slow:
    """A sink that takes a little at a time, and nothing while it hangs."""

    def __init__(self):
        self.taken, self.works, self.closed = bytearray(), threading.Event(), threading.Event()

    def write(self, data):
        self.works.wait()
        self.taken += data[:50_000]
        return len(data[:50_000])

    def close(self):
        self.closed.set()


def relay_to(sink, text):
    relay = output.Relay(sink)
    with open(relay.fd, "wb", closefd=False) as pipe:
        pipe.write(text)
    return relay


def test_a_sink_that_works_gets_every_byte(monkeypatch):
    monkeypatch.setattr(output, "STALL_SECONDS", 600)
    sink, text = Slow(), numbered(0, 500_000)
    sink.works.set()
    relay_to(sink, text).close()
    assert sink.closed.wait(120) and sink.taken == text


def test_a_sink_that_hangs_holds_nobody_up_and_then_gets_the_newest_text(monkeypatch):
    monkeypatch.setattr(output, "STALL_SECONDS", 0.01)
    sink, text = Slow(), numbered(0, 500_000)
    relay = relay_to(sink, text)
    assert relay.recent().endswith("line 499999\n")
    sink.works.set()
    relay.close()
    assert sink.closed.wait(120)
    head, lost, tail = re.split(
        rb"\nslurmft: ([\d,]+) bytes could not be written here\n", sink.taken
    )
    assert text.startswith(head) and text.endswith(tail)
    assert len(head) + int(lost.replace(b",", b"")) + len(tail) == len(text)


def test_a_log_waits_for_its_folder_and_never_makes_it(tmp_path):
    log = tmp_path / "logs" / "rank.log"
    relay = relay_to(output.LogFile(log, 1000), b"kept\n")
    relay.drain(output.time.monotonic() + 0.1)
    log.parent.mkdir()
    wait_for(lambda: log.exists() and log.read_bytes() == b"kept\n", "the line")
    relay.close()


@settings(max_examples=30)
@given(counts=st.lists(st.integers(1, 40), min_size=1, max_size=12))
def test_a_log_keeps_its_newest_lines_whole_in_two_bounded_parts(tmp_path_factory, counts):
    log, written = tmp_path_factory.mktemp("logs") / "rank.log", 0
    file, older = output.LogFile(log, 100), output.older_part(log)
    for count in counts:
        data, written = numbered(written, written + count), written + count
        while data:
            data = data[file.write(data) :]
    file.close()
    parts = [path.read_bytes() for path in (older, log) if path.exists()]
    assert all(part.startswith(b"line ") and len(part) < 110 for part in parts)
    kept, everything = b"".join(parts), numbered(0, written)
    assert everything.endswith(kept) and len(kept) >= min(100, len(everything))


def test_a_log_that_others_hold_open_is_trimmed_under_them(tmp_path):
    with open(log := tmp_path / "agent.log", "ab", buffering=0) as held:
        for text in (b"old\n", b"too much\n", b"new\n"):
            held.write(text)
            output.trim(log, 10)
    assert (output.older_part(log).read_bytes(), log.read_bytes()) == (b"old\ntoo much\n", b"new\n")


def test_the_echo_follows_a_log_through_its_rotation(tmp_path):
    log, shown = tmp_path / "rank.log", tmp_path / "terminal"
    log.write_bytes(numbered(0, 20))
    with shown.open("wb") as terminal, echoing(log, terminal.fileno()):
        with log.open("ab") as file:
            file.write(numbered(20, 25))
        os.replace(log, output.older_part(log))
        log.write_bytes(numbered(25, 28))
    wait_for(lambda: shown.read_bytes() == numbered(20, 28), "each new line, once")
