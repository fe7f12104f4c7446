"""The loop whose checkpoints are in `loaders-v1` and `loaders-v2`. Never write those again."""

from tests.worker.loader_parts import make_loader, noise, reading, seed

SAVED_STEP, STEPS = 7, 13
LOADERS = {
    "random": ("torch", "augmented", "random", "none", False),
    "seeded": ("torch", "plain", "seeded", "one", False),
    "stream": ("torch", "stream by epoch", "in order", "none", False),
    "stateful": ("torchdata", "plain", "random", "none", False),
    "counted": ("torchdata", "stream", "in order", "one", False),
    "bare": ("torchdata", "plain", "stateful sharded", "none", True),
}


def build():
    seed()
    made = {name: reading(make_loader(*choice), bare) for name, (*choice, bare) in LOADERS.items()}

    def step(index):
        return [*(at(index).tolist() for _, at in made.values()), noise()]

    return {name: state for name, (state, _) in made.items()}, step
