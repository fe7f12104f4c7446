from slurmft.health.findings import QUIET_SECONDS, Deduplicator, Finding
from slurmft.health.hardware import (
    GpuHealth,
    GpuReading,
    PortHealth,
    PortReading,
    judge_disk,
    judge_memory,
)


def actions(health, readings, every_seconds=30):
    return [
        " ".join(finding.action for finding in health.judge(reading, index * every_seconds))
        for index, reading in enumerate(readings)
    ]


def gpu(*readings):
    return actions(GpuHealth("0000:3b:00"), readings)


def port(*readings, every_seconds=30):
    return actions(PortHealth("mlx5_0:1", readings[0]), readings, every_seconds)


def test_a_finding_is_news_once_unless_it_worsens_or_returns_much_later():
    repeats = Deduplicator()
    note, drain = Finding("gpu", "note", "hot", "90 C"), Finding("gpu", "drain", "hot", "99 C")
    assert [repeats.is_news(note, now) for now in range(0, 5000, 100)] == [True] + [False] * 49
    assert repeats.is_news(drain, 5000) and not repeats.is_news(note, 5001)
    assert repeats.is_news(Finding("gpu", "note", "cold"), 5001)
    assert repeats.is_news(note, 5002 + QUIET_SECONDS, every_seconds=3600)
    assert not repeats.is_news(note, 5002 + QUIET_SECONDS + 3600, every_seconds=3600)


def test_old_ecc_errors_are_ignored_and_a_second_new_one_drains():
    counts = (7, 7, None, 9, 9, 10)
    assert gpu(*(GpuReading(count) for count in counts)) == ["", "", "", "note", "", "drain"]
    assert gpu(GpuReading(remap_pending=True), GpuReading(remap_failed=True)) == ["note", "drain"]


def test_only_a_link_that_was_up_and_stays_down_drains():
    states = (True, False, True, False, False)
    assert gpu(*(GpuReading(links={0: up, 1: False}) for up in states)) == [""] * 4 + ["drain"]
    states = ("ACTIVE", "INIT", "ACTIVE", "DOWN", "GONE")
    assert port(*map(PortReading, states)) == [""] * 4 + ["drain"]


def test_what_only_slows_a_host_is_a_note():
    hot = GpuReading(slowdowns=("too hot",))
    assert gpu(hot, GpuReading(), hot, hot) == ["", "", "", "note"]
    assert port(PortReading("ACTIVE", 400), PortReading("ACTIVE", 200)) == ["", "note"]


def test_error_counters_count_by_their_rate():
    # A long past, a burst, a storm, a reset.
    counts = (60_000, 60_090, 60_090, 60_100, 61_000, 0, 5)
    expected = ["", "", "", "", "note", "", ""]
    assert port(*(PortReading("ACTIVE", errors={"symbols": n}) for n in counts)) == expected
    assert gpu(*(GpuReading(errors={"replays": n}) for n in counts)) == expected


def test_a_port_that_flaps_often_drains():
    readings = [PortReading("ACTIVE", times_downed=count) for count in (40, 41, 41, 42, 43)]
    assert port(*readings) == ["", "note", "", "note", "drain"]
    assert port(*readings, every_seconds=3000) == ["", "note", "", "note", "note"]


def test_shortages_are_notes_and_broken_memory_drains():
    assert judge_memory(10, 100, 0) == judge_disk("/a", 1 << 40, None) == []
    assert [finding.action for finding in judge_memory(1, 100, 1)] == ["drain", "note"]
    full = judge_disk("/a", 0, None) + judge_disk("/a", 1 << 40, 3)
    assert [finding.action for finding in full] == ["note", "note"]
