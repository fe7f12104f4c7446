"""Every token of these sources is its own number, so a batch says exactly what was read."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmft import Config, DataLoader
from slurmft.config.checks import check_same_run
from slurmft.config.loading import from_values, values_of
from slurmft.config.phases import number_at, periods
from slurmft.config.render import to_toml
from slurmft.data import tapes as tapes_module
from slurmft.data.corpus import survey
from slurmft.data.order import Blend
from slurmft.data.tapes import Tape
from slurmft.errors import InputError
from slurmft.launcher.prepare import identity_of
from slurmft.launcher.resume import with_fixed_values
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.train.batches import Loader, batch_at

SIZES, APART = (193, 241, 337), 1000  # With any block of 48 tokens or a divisor, none is left over.


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for number, size in enumerate(SIZES):
        np.save(folder / f"{'abc'[number]}.npy", np.arange(size, dtype="<u2") + APART * number)
    return [str(folder / f"{name}.npy") for name in "abc"]


def config(paths, phases=(), **more):
    values = values_of(Config.load("demo", "model.vocab_size=3000", "parallel.dp=1"))
    values |= {"data.paths": paths, "data.seq_len": 4, "train.global_batch": 4}
    more = {key.replace("_", ".", 1): value for key, value in more.items()}
    return from_values(values | {"phases": list(phases)} | more)


def read(config, steps, dp=1, overrides=ScheduleOverrides()):  # noqa: B008
    """Each step's global batch, put together from the ranks' parts."""
    config = from_values(values_of(config) | {"parallel.dp": dp})
    ranks = [Loader(config, SimpleNamespace(pp_rank=0, dp_rank=rank)) for rank in range(dp)]
    batches = []
    for step in steps:
        for loader in ranks:
            loader.samples.place(overrides.batch_of)
        parts = [batch_at(loader, overrides.batch_of(step)) for loader in ranks]
        inputs, targets = (torch.cat(each) for each in zip(*parts, strict=True))
        assert ((targets == inputs + 1) | (targets % APART == 0)).all()
        assert torch.equal(inputs[:, 1:], targets[:, :-1])  # Each sample is contiguous.
        batches.append(inputs.tolist())
    return batches


@st.composite
def runs(draw, sources, lengths):
    def blend():
        paths = draw(st.permutations(sources))[: draw(st.integers(1, 3))]
        weights = [draw(st.integers(1, 7)) for _ in paths] if draw(st.booleans()) else []
        return {"data.paths": paths, "data.weights": weights}

    phases = []
    for step in sorted(draw(st.sets(st.integers(2, 40), max_size=4))):
        phase = {"start_step": step, "train.global_batch": draw(st.sampled_from([4, 8, 12]))}
        phase |= blend() if draw(st.booleans()) else {}
        phases.append(phase | ({"data.seq_len": draw(lengths)} if draw(st.booleans()) else {}))
    first = blend()
    keys = {"data_weights": first["data.weights"], "run_seed": draw(st.integers(0, 9))}
    keys |= {"data_seq_len": draw(lengths), "data_block_len": draw(st.sampled_from([0, 48]))}
    keys |= {"data_shuffle": draw(st.sampled_from(["", "together"]))}
    return config(first["data.paths"], phases, **keys)


def tapes(batches):
    found = {number: [] for number in range(len(SIZES))}
    for token in (token for batch in batches for row in batch for token in row):
        found[token // APART].append(token % APART)
    return found


@settings(max_examples=25)
@given(st.data())
def test_each_sample_is_used_once_an_epoch_for_any_phases_and_ranks(sources, data):
    length = data.draw(st.sampled_from([2, 4, 8]))
    run = data.draw(runs(sources, st.just(length)).filter(lambda run: run.data.weights))
    batches = read(run, range(1, 61), dp=data.draw(st.sampled_from([1, 2, 4])))
    assert batches == read(run, range(60, 0, -1))[::-1]
    for number, tape in tapes(batches).items():
        epoch = SIZES[number] - 1
        for first in range(0, len(tape), epoch):
            assert len(set(tape[first : first + epoch])) == len(tape[first : first + epoch])
        assert len(set(tape)) == min(len(tape), epoch)


@settings(max_examples=30)
@given(st.data())
def test_no_token_comes_again_before_its_source_is_used_up_at_any_length(sources, data):
    run = data.draw(runs(sources, st.sampled_from([2, 3, 4, 6, 12])))
    skips = data.draw(st.lists(st.tuples(st.integers(0, 45), st.integers(1, 2)), max_size=1))
    overrides, steps = ScheduleOverrides().skipping(skips), range(1, 51)
    batches = read(run, steps, data.draw(st.sampled_from([1, 2, 4])), overrides)
    for step, batch in zip(steps, batches, strict=True):
        now = periods(run)[number_at(run, step)].config
        assert np.shape(batch) == (now.train.global_batch, now.data.seq_len)
    if not run.data.weights and len(run.data.paths) > 1:
        return  # One stream's blocks cross its files.
    # Only skipped batches, less than a sample at each phase, and a block's remainder are left out.
    passed = sum(count * 144 for _, count in skips) + 12 * len(run.phases) + 11
    for number, tape in tapes(batches).items():
        counts = Counter()
        for token in tape:
            counts[token] += 1
            assert counts.total() > (counts[token] - 1) * (SIZES[number] - 1 - 11) - passed


@settings(max_examples=15)
@given(st.integers(2, 70), st.integers(0, 9), st.sampled_from([2, 4]), st.sampled_from([1, 2]))
def test_a_stream_that_a_later_phase_takes_apart_goes_on_with_what_is_unread(
    sources, step, seed, length, dp
):
    plain = from_values(with_fixed_values(values_of(config(sources, run_seed=seed))))
    anneal = {"data.paths": sources[1:], "data.weights": [1, 3], "data.seq_len": length}
    later = [{"start_step": step} | anneal, {"start_step": step + 3, "data.paths": sources}]
    run = from_values(values_of(plain) | {"phases": later})
    check_same_run(identity_of(plain, survey(plain)), identity_of(run, survey(run)), "", step - 1)
    before = read(run, range(1, step))
    assert before == read(plain, range(1, step))
    rows = [row for batch in before for row in batch]
    seen = tapes([rows[len(rows) // 192 * 192 :]])  # The stream has 192 blocks.
    after = tapes(read(run, range(step, step + 220), dp))
    # Each source's whole blocks lie between these tokens.
    for number, whole in enumerate([range(192), range(3, 239), range(2, 334)]):
        left = sorted(set(whole) - set(seen[number]))
        assert sorted(after[number][: len(left)]) == left
        assert sorted(after[number][len(left) :][: len(whole)]) == list(whole)


@settings(max_examples=25)
@given(st.data())
def test_phases_that_are_added_later_always_take_what_has_been_read_least(sources, data):
    run = data.draw(runs(sources, st.sampled_from([2, 3, 4, 6, 8, 12, 16])))
    first = values_of(run) | {"phases": [], "data.block_len": 0, "data.shuffle": ""}
    plain = from_values(with_fixed_values(first))
    run = from_values(values_of(plain) | {"phases": values_of(run)["phases"]})
    steps = range(1, 51)
    batches = read(run, steps, dp=data.draw(st.sampled_from([1, 2, 4])))
    assert batches == read(run, steps[::-1])[::-1]
    before = periods(run)[0].steps
    assert batches[:before] == read(plain, steps[:before])

    samples = survey(run).samples
    reads = np.zeros(samples.stream.tokens, int)
    for step in steps:
        mix, batch = samples.find(step - 1)
        for row in range(mix.global_batch):
            tape = mix.tapes[mix.blend.at(batch * mix.global_batch + row)[0]]
            start, length = mix.start(batch, row), tape.block_len
            if (start - tape.first) % length == 0:
                each = reads[tape.first :][: tape.blocks * length].reshape(-1, length).sum(axis=1)
                # The few tokens at a source's end fit some lengths only, and so fall behind.
                rivals = each[: tape.blocks - 32 // length]
                assert each[(start - tape.first) // length] <= rivals.min()
                reads[start : start + length] += 1


def test_a_long_phase_that_is_added_repeats_nothing_while_whole_stretches_are_unread(sources):
    plain = from_values(with_fixed_values(values_of(config(sources[2:]))))

    def with_long_steps(count):
        later = [
            {"start_step": 4, "data.seq_len": 12},
            {"start_step": 4 + count, "data.seq_len": 4},
        ]
        return from_values(values_of(plain) | {"phases": later})

    # 12 short samples touch at most 12 of the 28 long ones. The short ones then read the rest.
    run = with_long_steps(4)
    assert sorted(tapes(read(run, range(1, 14)))[2]) == list(range(336))
    assert not list(survey(run).samples.warnings())
    run = with_long_steps(7)
    assert set(tapes(read(run, range(1, 11)))[2]) == set(range(336))
    [warning] = survey(run).samples.warnings()
    assert "step 4, about 14% of the tokens from c.npy have been read before" in warning


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 700)), min_size=1, max_size=4))
def test_the_tiles_of_a_long_source_count_each_read_and_lose_no_block(stages):
    with mock.patch.multiple(tapes_module, ONE_TILE_BLOCKS=32, TILE_BLOCKS=16):
        own = tape = Tape("a", 5, 604, 3, seed=1)
        reads, count = np.zeros(620, int), 90
        for length, following in stages:
            for number in range(count):
                reads[tape.start(number * tape.block_len) :][: tape.block_len] += 1
            offset = count * tape.block_len
            assert np.array_equal(tape.reads_between(np.arange(621), offset), reads)
            tape, count = own.recut(length, tape, offset), following
    starts = {tape.start(number * length) for number in range(8 * tape.blocks)}
    assert starts == set(range(5, 5 + tape.blocks * length, length))


def test_a_path_of_trillions_of_tokens_goes_on_with_its_unread_blocks_at_once():
    blocks, length = 2 * 10**9, 8192
    stream = Tape("a+b", 0, blocks * length + 1, length, seed=3)
    path, offset = Tape("a", 0, stream.tokens // 3, length, seed=4), blocks // 2 * length

    def shares_read(tape, numbers):
        starts = (tape.start(number * tape.block_len) for number in numbers)
        edges = (np.array([start, start + tape.block_len]) for start in starts)
        return np.array([stream.reads_between(each, offset)[0] / tape.block_len for each in edges])

    rest = path.recut(length, stream, offset)
    unread = rest.blocks // 2
    assert not shares_read(rest, range(0, unread * 9 // 10, unread // 40)).any()
    # Half has been read, so hardly any stretch of 16 blocks is wholly unread.
    long = path.recut(16 * length, stream, offset)
    assert shares_read(long, range(0, long.blocks // 20, long.blocks // 400)).mean() < 0.3


def test_a_long_source_may_be_cut_anew_only_so_often_and_a_short_one_freely():
    def cut(own, times):
        tape = own
        for number in range(times):
            tape = own.recut(9 + number, tape, 10 * tape.block_len)
        return tape

    long, short = (Tape("a", 0, tokens, 8, seed=1) for tokens in (10**12, 10**4))
    assert (cut(long, 12).recuts, cut(short, 100).recuts) == (12, 100)
    with pytest.raises(InputError, match="cut a anew more than 12 times"):
        cut(long, 13)


@given(st.lists(st.integers(1, 99), min_size=1, max_size=9), st.integers(0, 200))
def test_a_blend_counts_its_draws_without_making_them(weights, positions):
    made = Counter(Blend(weights).at(position)[0] for position in range(positions))
    assert Blend(weights).draws(positions) == [made[part] for part in range(len(weights))]


@pytest.mark.parametrize(
    ("chosen", "weights"),
    [("a", []), ("abc", []), ("cab", [5, 3, 2]), ("aa", []), ("aba", [1] * 3)],
)
def test_a_run_keeps_the_first_releases_order_up_to_a_phase_that_is_added(sources, chosen, weights):
    paths = [sources["abc".index(name)] for name in chosen]
    keys = {"seq_len": 5, "validation_fraction": 0.2, "weights": weights}
    later = [{"start_step": 51, "data.seq_len": 16, "train.global_batch": 2}]
    named = {f"data_{key}": value for key, value in keys.items()}
    run = config(paths, later, data_block_len=5, run_seed=3, **named)
    loader = Loader(run, SimpleNamespace(pp_rank=0, dp_rank=0))
    trained = DataLoader(paths, global_batch=4, seed=3, **keys)
    held_out = DataLoader(paths, global_batch=4, seed=3, split="validation", **keys)
    for index in range(50):
        assert all(map(torch.equal, batch_at(loader, index), next(trained)))
        assert all(
            map(torch.equal, loader.read(loader.samples.validation(0)[0], index), next(held_out))
        )


def test_longer_samples_are_whole_if_the_first_launch_knew_of_them_and_seeking_is_free(sources):
    phases = [{"start_step": 4, "data.seq_len": 16}, {"start_step": 10**12, "data.seq_len": 8}]
    run = config(sources[:1], phases, train_global_batch=3)
    for batch in read(run, [3, 4, 5, 10**12 - 1, 10**15]):
        assert all(row == list(range(row[0], row[0] + len(row))) for row in batch)


def test_each_source_is_validated_on_its_own_tokens_in_every_phase(sources):
    later = [{"start_step": 9, "data.paths": sources[1:], "data.weights": [1, 9]}]
    held = {"data_validation_fraction": 0.25, "train_validate_every_steps": 5}
    loader = Loader(config(sources[:1], later, **held), SimpleNamespace(pp_rank=0, dp_rank=0))
    early, late = (loader.samples.validation(number)[1] for number in (0, 1))
    assert list(early) == ["a.npy", "b.npy", "c.npy"] and early.keys() == late.keys()
    for number, name in enumerate(early):
        inputs = loader.read(early[name], 0)[0]
        assert torch.equal(inputs, loader.read(late[name], 0)[0])
        assert 0.75 * SIZES[number] <= (inputs - APART * number).min() < SIZES[number]


def test_a_source_with_less_than_a_sample_held_out_is_left_out_of_the_validation(sources):
    def run(seq_len):
        later = [{"start_step": 9, "data.paths": sources, "data.seq_len": seq_len}]
        held = {"data_validation_fraction": 0.1, "train_validate_every_steps": 5}
        return config(sources[2:], later, train_global_batch=2, train_micro_batch=1, **held)

    whole = survey(run(24)).samples.validation(1)[0]
    assert [tape.name for tape in whole.tapes] == ["c.npy"]
    with pytest.raises(InputError, match="from step 9, too little data: no source has a whole"):
        survey(run(36))


def test_a_stream_that_is_taken_apart_keeps_its_held_out_end_and_counts_its_epochs(sources):
    later = [{"start_step": 20, "data.weights": [1, 1, 2]}]
    held = {"data_validation_fraction": 0.2, "train_validate_every_steps": 5, "train_steps": 28}
    run = config(sources, later, data_shuffle="together", **held)
    loader = Loader(run, SimpleNamespace(pp_rank=0, dp_rank=0))
    early, late = (loader.read(loader.samples.validation(number)[0], 0)[0] for number in (0, 1))
    assert torch.equal(early, late) and early.min() >= 2183 > np.max(read(run, range(1, 99)))
    samples = survey(run).samples
    assert samples.epochs()["a.npy"] == pytest.approx(76 / 154 + 9 / 48)
    assert list(samples.validation(1)[1]) == ["c.npy"]
    assert "a.npy has no validation loss of its own" in next(samples.warnings())


def test_a_run_with_a_held_out_end_may_go_over_to_validation_paths(sources, tmp_path):
    for name in "xy":
        np.save(tmp_path / f"{name}.npy", np.arange(50, dtype="<u2"))
    later = [{"start_step": 20, "data.weights": [1, 1, 2]}]
    held = {"data_validation_fraction": 0.2, "train_validate_every_steps": 5}
    run = config(sources, later, data_shuffle="together", **held)
    paths = [str(tmp_path / f"{name}.npy") for name in "xy"]
    changed = from_values(values_of(run) | {"data.validation_paths": paths})
    data = survey(changed, resuming=True)
    check_same_run(identity_of(run, survey(run)), identity_of(changed, data), "")
    assert read(changed, range(1, 40)) == read(run, range(1, 40))
    loader = Loader(changed, SimpleNamespace(pp_rank=0, dp_rank=0))
    assert list(loader.samples.validation(1)[1]) == ["x.npy", "y.npy"]
    assert not list(data.samples.warnings())


def test_only_phases_that_have_not_begun_may_change_and_a_refusal_names_the_key(sources):
    def of(*phases, paths=sources[:2]):
        run = config(paths, phases, data_block_len=4)
        return identity_of(run, survey(run))

    ramp, more = {"start_step": 10, "train.global_batch": 8}, {"start_step": 30}
    check_same_run(of(ramp), of(ramp, more | {"data.paths": sources}), "here", 29)
    check_same_run(of(ramp), of(), "here", 9)
    for current, words in [
        (of(), "no longer has the one that began at step 10"),
        (of(ramp, more | {"data.seq_len": 8}), "a new one from step 30"),
        (of(ramp | {"train.global_batch": 12}), "step 10, train.global_batch was 8 and is now 12"),
        (
            of(ramp, {"start_step": 99, "data.weights": [1, 2]}),
            "data.shuffle was 'together' and is",
        ),
    ]:
        with pytest.raises(InputError, match=words):
            check_same_run(of(ramp), current, "here", 30)
    with pytest.raises(InputError, match=r"a\.npy is in both .* would train on it again"):
        of(more | {"data.paths": [sources[0].replace("a.npy", "*.npy")]})
    with pytest.raises(InputError, match="in the phase from step 30, too little data"):
        of(more | {"data.seq_len": 512})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[{start_step=5, train.lr=1}]", "sets train.lr, and a phase sets some of data.paths"),
        ("[{start_step=5}]", "sets nothing"),
        ("[{data.seq_len=8}]", "needs a start_step"),
        ("[{start_step=5, data.seq_len=0}]", "data.seq_len = 0 is not valid"),
        ("[{start_step=5, data.seq_len=8}, {start_step=5, data.seq_len=4}]", "two phases"),
        ("[{start_step=5, data.paths=[a]}]", "in quotes"),
    ],
)
def test_a_bad_phase_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        Config.load("demo", f"phases={text}")


def test_phases_can_be_appended_to_a_printed_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    added = "[[phases]]\nstart_step = 9\ndata.paths = 'b'\n[[phases]]\nstart_step = 4\n"
    file = tmp_path / "my.toml"
    file.write_text(to_toml(Config.load("demo")) + added + '"data.seq_len" = 8\n')
    loaded = Config.load("my.toml")
    last = periods(loaded)[-1]
    assert (last.steps, last.config.data.seq_len) == (52, 8)
    assert last.config.data.paths == (str(tmp_path / "b"),)
    file.write_text(to_toml(loaded))
    assert Config.load("my.toml") == loaded
