"""The learning rate, as a pure function of the step."""

import math

from slurmft.config.schema import Train


def learning_rate(train: Train, step: int) -> float:
    """For step 1, 2 and so on: up to the peak at warmup_steps, then down to the floor."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    start, end = train.warmup_steps, train.decay_steps or train.steps
    if train.decay == "wsd":
        start = max(start, train.decay_start_step or end * 4 // 5)
    if train.decay == "constant" or step <= start:
        return train.lr
    progress = min(1.0, (step - start) / max(1, end - start))
    left = (1 + math.cos(math.pi * progress)) / 2 if train.decay == "cosine" else 1 - progress
    return train.lr * (train.min_lr_fraction + (1 - train.min_lr_fraction) * left)
