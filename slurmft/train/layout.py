"""The arithmetic of a parallel layout: whether it is possible, and which layers go where."""

from collections.abc import Callable, Iterator

from slurmft.config import Config
from slurmft.config.phases import periods
from slurmft.errors import InputError


def check(config: Config) -> None:
    """Raises InputError with every reason why the built-in trainer cannot run this config."""
    for period in periods(config):
        each = period.config
        if problems := [*_model(each), *_tensor(each), *_pipeline(each), *_batch(each)]:
            raise InputError(f"impossible layout: {period.label}" + "\n  and ".join(problems))


def fits_batch(config: Config) -> bool:
    return not any(_batch(config))


def microbatches(config: Config) -> int:
    """Forward passes of one data-parallel rank in one step."""
    return config.train.global_batch // (config.parallel.dp * config.train.micro_batch)


def stage_layers(layers: int, stages: int) -> list[range]:
    """Each stage's layers. Extra layers go to the middle first: the ends have other work."""
    each, extra = divmod(layers, stages)
    longer = set([*range(1, stages - 1), 0][:extra])
    result, start = [], 0
    for stage in range(stages):
        result.append(range(start, start := start + each + (stage in longer)))
    return result


def _model(config: Config) -> Iterator[str]:
    model = config.model
    if model.dim % (2 * model.heads):
        yield (
            f"model.dim = {model.dim} does not give model.heads = {model.heads} heads of an even "
            f"width, as rotary embeddings need; try model.dim = {_near(model.dim, 2 * model.heads)}"
        )
    if model.heads % model.kv_heads:
        yield (
            f"model.heads = {model.heads} is not a multiple of model.kv_heads = {model.kv_heads}; "
            f"try model.kv_heads = {_near_divisors(model.kv_heads, model.heads)}"
        )
    if model.rope_high_freq_factor <= model.rope_low_freq_factor:
        yield (
            f"model.rope_high_freq_factor = {model.rope_high_freq_factor} is not above "
            f"model.rope_low_freq_factor = {model.rope_low_freq_factor}"
        )


def _tensor(config: Config) -> Iterator[str]:
    tp = config.parallel.tp
    split = {
        "model.heads": config.model.heads,
        "model.kv_heads": config.model.kv_heads,
        "model.ffn_dim": config.model.ffn_dim,
        "model.vocab_size": config.model.vocab_size,
        "data.seq_len": config.data.seq_len,
    }
    for key, value in split.items():
        if value % tp:
            yield (
                f"{key} = {value} does not divide by parallel.tp = {tp}; try {key} = "
                f"{_near(value, tp)}, or parallel.tp = {_near_divisors(tp, *split.values())}"
            )


def _pipeline(config: Config) -> Iterator[str]:
    layers, pp, per_rank = config.model.layers, config.parallel.pp, config.parallel.stages_per_rank
    if pp > layers:
        yield (
            f"parallel.pp = {pp} is more than model.layers = {layers}; "
            f"try parallel.pp = {layers} or less"
        )
    elif pp == 1 and per_rank > 1:
        yield (
            f"parallel.stages_per_rank = {per_rank} interleaves a pipeline, and parallel.pp = 1 "
            "has none; try parallel.stages_per_rank = 1"
        )
    elif pp * per_rank > layers + 2:  # the embedding and the head can be stages of their own
        yield (
            f"parallel.pp = {pp} x parallel.stages_per_rank = {per_rank} is more stages than "
            f"model.layers = {layers} can fill; "
            f"try parallel.stages_per_rank = {(layers + 2) // pp} or less"
        )
    if pp > 1 and not config.parallel.keep_gathered:
        yield (
            f"parallel.keep_gathered = false needs parallel.pp = 1, not {pp}: "
            "a pipeline would gather its weights again for every microbatch"
        )


def _batch(config: Config) -> Iterator[str]:
    parallel, batch, micro = config.parallel, config.train.global_batch, config.train.micro_batch
    pp, dp, interleaved = parallel.pp, parallel.dp, parallel.stages_per_rank > 1
    if dp % parallel.dp_replicas:
        yield (
            f"parallel.dp = {dp} does not divide by parallel.dp_replicas = {parallel.dp_replicas}; "
            f"try parallel.dp_replicas = {_near_divisors(parallel.dp_replicas, dp)}"
        )

    def works(micro: int) -> bool:
        count, left = divmod(batch, dp * micro)
        return not left and (count < pp or not count % pp if interleaved else count >= pp)

    if works(micro):
        return
    if batch % (dp * micro):
        reason = "is not a whole number of microbatches"
    else:
        need = "interleaving needs fewer than, or a multiple of," if interleaved else "1F1B needs"
        reason = f"gives each rank {microbatches(config)} microbatches, and {need} {pp}"
    batches = _near(batch, dp * micro * (pp if interleaved else 1), least=dp * micro * pp)
    micros = _neighbours(micro, works)
    yield (
        f"train.global_batch = {batch}, over parallel.dp = {dp} ranks in train.micro_batch = "
        f"{micro} with parallel.pp = {pp}, {reason}; try train.global_batch = {batches}"
        + (f", or train.micro_batch = {micros}" if micros else "")
    )


def _near(value: int, unit: int, least: int = 1) -> str:
    """The multiples of `unit` on either side of `value`."""
    below = value // unit * unit
    return f"{below} or {below + unit}" if below >= least else str(max(below + unit, least))


def _near_divisors(value: int, *wholes: int) -> str:
    return _neighbours(value, lambda divisor: all(whole % divisor == 0 for whole in wholes))


def _neighbours(value: int, works: Callable[[int], bool]) -> str:
    reach = 4096  # so that an absurd value is refused quickly
    sides = range(min(value - 1, reach), 0, -1), range(value + 1, value + reach)
    found = [next(filter(works, side), None) for side in sides]
    return " or ".join(str(candidate) for candidate in found if candidate)
