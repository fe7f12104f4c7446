from hypothesis import given
from hypothesis import strategies as st

from slurmft.protocol.barrier import SnapshotBarrier

# What one member does at each step: takes a snapshot, says that it could not, or is silent.
conduct = st.lists(st.sampled_from([True, True, True, False, None]), min_size=8, max_size=8)


@given(st.lists(conduct, min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_a_step_completes_exactly_when_all_took_it_whatever_the_interleaving(members, random):
    queues = {
        member: [(step, taken) for step, taken in enumerate([*steps, True], 1) if taken is not None]
        for member, steps in enumerate(members)
    }
    barrier, complete, void = SnapshotBarrier(queues, 0), [], []
    while waiting := [member for member, queue in queues.items() if queue]:
        member = random.choice(waiting)
        step, taken = queues[member].pop(0)
        done, voided = barrier.add(member, step, taken)
        complete += [step] * done
        void += voided
    outcomes = list(zip(*members, strict=True))
    assert complete == [*(step for step, did in enumerate(outcomes, 1) if all(did)), 9]
    held_in_vain = {step for step, did in enumerate(outcomes, 1) if any(did) and not all(did)}
    assert held_in_vain <= set(void) and not set(void) & set(complete)
