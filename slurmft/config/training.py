"""The keys of the built-in trainer: the model, its layout and its optimizer."""

from typing import Annotated, Literal

from msgspec import Meta

from slurmft.config.section import Section


class Model(Section, frozen=True, kw_only=True):
    vocab_size: Annotated[int, Meta(ge=2, description="Number of token ids.")] = 256
    dim: Annotated[int, Meta(ge=2, description="Width of the residual stream.")] = 64
    layers: Annotated[int, Meta(ge=1, le=4096, description="Number of decoder layers.")] = 4
    heads: Annotated[int, Meta(ge=1, description="Query heads.")] = 4
    kv_heads: Annotated[int, Meta(ge=1, description="Key and value heads.")] = 2
    ffn_dim: Annotated[int, Meta(ge=1, description="Hidden width of the SwiGLU block.")] = 192
    rope_theta: Annotated[float, Meta(gt=0, description="Base of the rotary embedding.")] = 500000.0
    norm_eps: Annotated[float, Meta(gt=0, description="RMSNorm's epsilon.")] = 1e-5
    init_std: Annotated[float, Meta(gt=0, description="Deviation of the initial weights.")] = 0.02
    dropout: Annotated[
        float, Meta(ge=0, lt=1, description="Dropout on the attention and SwiGLU outputs.")
    ] = 0.0
    tie_embeddings: Annotated[
        bool, Meta(description="The output head has the same weights as the embedding.")
    ] = False
    rope_factor: Annotated[
        float, Meta(ge=1, description="Llama 3.1's scaling: slow rotations get this much slower.")
    ] = 1.0
    rope_low_freq_factor: Annotated[
        float, Meta(gt=0, description="A rotation with fewer turns in the original length is slow.")
    ] = 1.0
    rope_high_freq_factor: Annotated[
        float, Meta(gt=0, description="One with more turns is not scaled; those between, in part.")
    ] = 4.0
    rope_original_seq_len: Annotated[
        int, Meta(ge=1, description="The length that the model was trained on before scaling.")
    ] = 8192
    pretrained: Annotated[
        str, Meta(description="A Hugging Face Llama to start from: a folder or a hub name.")
    ] = ""


class Parallel(Section, frozen=True, kw_only=True):
    tp: Annotated[int, Meta(ge=1, description="Tensor and sequence parallel size.")] = 1
    pp: Annotated[int, Meta(ge=1, description="Pipeline parallel size.")] = 1
    dp: Annotated[int, Meta(ge=1, description="Data parallel size, replicas included.")] = 1
    dp_replicas: Annotated[
        int, Meta(ge=1, description="Whole copies of the model; each is sharded dp / this ways.")
    ] = 1
    stages_per_rank: Annotated[
        int, Meta(ge=1, description="Pipeline stages on a rank: 1 is 1F1B, more is interleaved.")
    ] = 1
    keep_gathered: Annotated[
        bool, Meta(description="Gather weights and reduce gradients once a step. Off saves memory.")
    ] = True
    timeout_seconds: Annotated[
        float, Meta(gt=0, description="Timeout of every collective, in every process group.")
    ] = 300.0

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp


class Train(Section, frozen=True, kw_only=True):
    steps: Annotated[int, Meta(ge=1, description="Optimizer steps in the whole run.")] = 100
    global_batch: Annotated[int, Meta(ge=1, description="Samples in one step, on all ranks.")] = 16
    micro_batch: Annotated[int, Meta(ge=1, description="Samples in one forward pass.")] = 1
    lr: Annotated[float, Meta(gt=0, description="Peak learning rate.")] = 3e-4
    min_lr_fraction: Annotated[
        float, Meta(ge=0, le=1, description="Where the decay ends, as a fraction of the peak.")
    ] = 0.1
    warmup_steps: Annotated[int, Meta(ge=0, description="Length of the linear warm-up.")] = 0
    decay: Annotated[Literal["cosine", "linear"], Meta(description="Shape of the decay.")] = (
        "cosine"
    )
    decay_steps: Annotated[
        int, Meta(ge=0, description="The step at which the decay ends. 0: train.steps.")
    ] = 0
    weight_decay: Annotated[float, Meta(ge=0, description="AdamW's decay, on matrices only.")] = 0.1
    beta1: Annotated[float, Meta(ge=0, lt=1, description="AdamW's first moment decay.")] = 0.9
    beta2: Annotated[float, Meta(ge=0, lt=1, description="AdamW's second moment decay.")] = 0.95
    eps: Annotated[float, Meta(gt=0, description="AdamW's epsilon.")] = 1e-8
    clip_norm: Annotated[
        float, Meta(ge=0, description="Limit on the global gradient norm. 0: no clipping.")
    ] = 1.0
    dtype: Annotated[
        Literal["bf16", "fp32"], Meta(description="Compute type. Weights and moments stay fp32.")
    ] = "bf16"
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Meta(description="auto: GPUs if the first launch has any.")
    ] = "auto"
    activation_checkpointing: Annotated[
        bool, Meta(description="Recompute each layer's activations in the backward pass.")
    ] = False
    compile: Annotated[bool, Meta(description="Run torch.compile on each layer.")] = False
    deterministic: Annotated[
        bool, Meta(description="On GPUs, use only kernels and reductions that repeat exactly.")
    ] = False
    validate_every_steps: Annotated[
        int, Meta(ge=0, description="Steps between validations. 0: never.")
    ] = 0
    validation_batches: Annotated[
        int, Meta(ge=1, description="Global batches in one validation.")
    ] = 1
