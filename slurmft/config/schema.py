"""The config: each key with its type, default, range and doc line."""

from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

MAX_PHASES = 100
_Count = Annotated[int, Meta(ge=0, le=2**48)]
Dtype = Literal["", "uint8", "uint16", "uint32", "int32", "int64"]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table of a config."""


class Run(Section, frozen=True, kw_only=True):
    dir: Annotated[
        str, Meta(description="Holds the journal, logs and metrics. Empty: runs/<config name>.")
    ] = ""
    seed: Annotated[
        int, Meta(ge=0, le=2**63 - 1, description="Seeds the weights, sample order and dropout.")
    ] = 0
    attach: Annotated[
        bool, Meta(description="Protect an unchanged script's transformers or Lightning Trainer.")
    ] = False
    allow_inject: Annotated[bool, Meta(description="Accept `slurmft inject`.")] = False
    log_megabytes: Annotated[
        int, Meta(ge=1, description="A rank's or agent's log of this size moves to NAME.log.1.")
    ] = 32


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
    decay: Annotated[
        Literal["cosine", "linear", "wsd", "constant"],
        Meta(description="Shape of the decay. wsd stays at the peak, and then falls in a line."),
    ] = "cosine"
    decay_start_step: Annotated[
        int, Meta(ge=0, description="For wsd: the last step at the peak. 0: 80% of decay_steps.")
    ] = 0
    decay_steps: Annotated[
        int, Meta(ge=0, description="Where the decay ends. 0: the first launch's train.steps.")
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
        int, Meta(ge=1, description="Global batches in one validation, and of each source in it.")
    ] = 1

    @property
    def validates(self) -> bool:
        return 0 < self.validate_every_steps <= self.steps


class Data(Section, frozen=True, kw_only=True):
    paths: Annotated[
        tuple[str, ...],
        Meta(description="Token or text files, Megatron prefixes, folders or globs."),
    ] = ()
    weights: Annotated[
        tuple[float, ...],
        Meta(description="Each path's share of the samples. Empty: all are read as one stream."),
    ] = ()
    dtype: Annotated[
        Dtype, Meta(description="The token type of files that do not state it, as nanoGPT's.")
    ] = ""
    seq_len: Annotated[int, Meta(ge=1, description="Tokens in one sample.")] = 64
    block_len: Annotated[
        int,
        Meta(
            ge=0, description="Tokens that are shuffled as one. 0: fits the first launch's phases."
        ),
    ] = 0
    shuffle: Annotated[
        Literal["", "together", "apart"],
        Meta(description="How paths without weights begin. Empty: fits the first launch's phases."),
    ] = ""
    validation_fraction: Annotated[
        float,
        Meta(
            ge=0,
            lt=1,
            description="The share held out at the end of the data, or of each weighted path.",
        ),
    ] = 0.0
    validation_paths: Annotated[
        tuple[str, ...], Meta(description="Separate validation data, in place of a fraction.")
    ] = ()
    skip_batches: Annotated[
        tuple[tuple[_Count, _Count], ...],
        Meta(description="Global batches to leave out, from 0, as [[first, count], ...]."),
    ] = ()


class Phase(Section, frozen=True, kw_only=True, omit_defaults=True):
    """One of [[phases]]. None stands for a key that it does not name."""

    start_step: int
    paths: tuple[str, ...] | None = field(default=None, name="data.paths")
    weights: tuple[float, ...] | None = field(default=None, name="data.weights")
    seq_len: int | None = field(default=None, name="data.seq_len")
    global_batch: int | None = field(default=None, name="train.global_batch")


class Cluster(Section, frozen=True, kw_only=True):
    ranks_per_host: Annotated[int, Meta(ge=1, le=128, description="Workers on each host.")] = 1
    spares: Annotated[int, Meta(ge=0, description="Warm hosts that wait to replace lost ones.")] = 0
    refill: Annotated[
        bool, Meta(description="Keep cluster.spares topped up from extra Slurm jobs.")
    ] = False
    hosts_per_domain: Annotated[
        int, Meta(ge=1, description="This many consecutive hosts can fail together.")
    ] = 1
    domain_pattern: Annotated[
        str, Meta(description="Or a regex: hosts whose names give the same match fail together.")
    ] = ""
    interface: Annotated[
        str, Meta(description="Network interface, such as ib0. Empty: the one between the hosts.")
    ] = ""
    min_dp: Annotated[
        int, Meta(ge=0, description="With no spare, shrink parallel.dp as far as this. 0: never.")
    ] = 0


class Slurm(Section, frozen=True, kw_only=True):
    partition: Annotated[str, Meta(description="For `submit`: sbatch's --partition.")] = ""
    account: Annotated[str, Meta(description="For `submit`: sbatch's --account.")] = ""
    qos: Annotated[str, Meta(description="For `submit`: sbatch's --qos.")] = ""
    time: Annotated[
        str, Meta(description='For `submit`: --time, as "2-00:00:00". Empty: the default.')
    ] = ""
    constraint: Annotated[str, Meta(description="For `submit`: sbatch's --constraint.")] = ""
    exclude: Annotated[str, Meta(description="For `submit`: sbatch's --exclude.")] = ""
    options: Annotated[
        tuple[str, ...], Meta(description='For `submit`: other sbatch options, as "--mem=900G".')
    ] = ()
    srun_options: Annotated[
        tuple[str, ...], Meta(description="For the agents' steps, such as pyxis's options.")
    ] = ()
    container_prefix: Annotated[
        tuple[str, ...], Meta(description='Words before an agent\'s command, as "apptainer".')
    ] = ()
    python: Annotated[
        str, Meta(description="The agents' Python, in a container. Empty: the controller's.")
    ] = ""
    max_steps: Annotated[
        int, Meta(ge=1, description="The agents are spread over at most this many Slurm steps.")
    ] = 128
    time_margin_seconds: Annotated[
        float, Meta(ge=0, description="Save and requeue this long before the time limit.")
    ] = 300.0
    max_requeues: Annotated[
        int, Meta(ge=0, description="Requeues in a row without progress before the run fails.")
    ] = 8
    requeue_seconds: Annotated[
        float, Meta(ge=0, description="What a requeue is assumed to cost, against a straggler.")
    ] = 600.0
    bad_hosts_dir: Annotated[
        str, Meta(description="Shares the record of bad hosts among runs. Empty: in run.dir.")
    ] = ""
    bad_host_hours: Annotated[
        float, Meta(gt=0, description="A host that failed is excluded for this long.")
    ] = 168.0
    drain: Annotated[
        bool, Meta(description="Also set bad hosts to DRAIN, which needs an administrator.")
    ] = False
    cordon_command: Annotated[
        tuple[str, ...], Meta(description="Run for each bad host, with it and the reason added.")
    ] = ()


class Checkpoint(Section, frozen=True, kw_only=True):
    uri: Annotated[
        str,
        Meta(description="A directory, s3://, gs:// or az:// URI. Empty: <run.dir>/checkpoints."),
    ] = ""
    snapshot_every_steps: Annotated[
        int, Meta(ge=0, description="Steps between snapshots in memory. 0: Young/Daly's interval.")
    ] = 0
    durable_every_steps: Annotated[
        int, Meta(ge=0, description="Steps between checkpoints. 0: Young/Daly's interval.")
    ] = 0
    mtbf_hours: Annotated[
        float, Meta(gt=0, description="Expected time between failures, until the run knows better.")
    ] = 3.0
    lazy: Annotated[
        bool, Meta(description="The trainer overlaps each snapshot with the next step.")
    ] = True
    copy_threads: Annotated[
        int,
        Meta(
            ge=0,
            le=256,
            description="Threads that copy and check a rank's CPU tensors. 0: automatic.",
        ),
    ] = 0
    peer_replicas: Annotated[
        int, Meta(ge=0, le=8, description="Other hosts that hold a copy of each snapshot.")
    ] = 1
    older_snapshots_gb: Annotated[
        float, Meta(ge=0, le=1e6, description="A host's memory for two older snapshots. 0: none.")
    ] = 16.0
    compression: Annotated[
        Literal["auto", "none", "zstd"], Meta(description="auto: none in a directory, else zstd.")
    ] = "auto"
    keep_last: Annotated[int, Meta(ge=1, description="Newest checkpoints to keep.")] = 3
    keep_daily: Annotated[bool, Meta(description="Also keep one checkpoint of each day.")] = True
    keep_every_steps: Annotated[
        int,
        Meta(ge=0, description="Steps between milestones: always written, and pinned. 0: none."),
    ] = 0
    on_written: Annotated[
        tuple[str, ...],
        Meta(description="Run for each new checkpoint, with its URI and step added. No shell."),
    ] = ()
    on_written_timeout_seconds: Annotated[
        float, Meta(gt=0, description="That command is killed after this long.")
    ] = 14400.0
    upload_timeout_seconds: Annotated[
        float, Meta(gt=0, description="A checkpoint that takes longer to write has failed.")
    ] = 1800.0
    warm_start: Annotated[
        str, Meta(description="Starts a new run from RUN_OR_URI, RUN_OR_URI@STEP or a manifest.")
    ] = ""


class Health(Section, frozen=True, kw_only=True):
    host_silence_seconds: Annotated[
        float, Meta(ge=2, description="A host with no heartbeat for this long is lost.")
    ] = 12.0
    hang_seconds: Annotated[
        float, Meta(ge=0, description="With no step for this long, a run is hung. 0: adaptive.")
    ] = 0.0
    section_seconds: Annotated[
        float, Meta(gt=0, description="Allowance for a validation, or another declared section.")
    ] = 1800.0
    straggler_slowdown: Annotated[
        float, Meta(ge=0, description="A host this much slower than others is drained. 0: never.")
    ] = 0.05
    straggler_seconds: Annotated[
        float, Meta(ge=0, description="It must be slow for this long, unless it is twice as slow.")
    ] = 30.0
    preflight_every_seconds: Annotated[
        float, Meta(ge=1, description="Between checks of an idle spare.")
    ] = 900.0
    probation_seconds: Annotated[
        float, Meta(ge=0, description="A cordoned host is tested again after this long. 0: never.")
    ] = 300.0
    start_seconds: Annotated[
        float, Meta(gt=0, description="Allowance for hosts to join, and to reach the first step.")
    ] = 1800.0
    stop_seconds: Annotated[
        float,
        Meta(gt=0, description="Allowance for workers to end a step, save on SIGTERM or die."),
    ] = 90.0
    in_place: Annotated[
        Literal["auto", "always", "never"],
        Meta(description="Whether survivors keep their process. auto: unless they use CUDA."),
    ] = "auto"
    leave_seconds: Annotated[
        float, Meta(gt=0, description="A survivor that takes longer to leave its step is forked.")
    ] = 2.0
    max_restarts: Annotated[
        int, Meta(ge=0, description="Restarts in a row without progress before the run fails.")
    ] = 5
    max_host_crashes: Annotated[
        int, Meta(ge=1, description="Crashes or hangs of one host in a day before its ranks move.")
    ] = 2
    max_cordons_per_hour: Annotated[
        int, Meta(ge=0, description="Past this for one cause, no more hosts are held to blame.")
    ] = 16


class Numerics(Section, frozen=True, kw_only=True):
    check_finite: Annotated[
        bool, Meta(description="Stop, and find the cause, when a step gives a NaN or an infinity.")
    ] = True
    on_spike: Annotated[
        Literal["skip", "lower-lr", "record"],
        Meta(description="Go back and skip its batches, go back and lower the rate, or go on."),
    ] = "skip"
    spike_patience_steps: Annotated[
        int, Meta(ge=2, le=10_000, description="An excursion that heals sooner is only a blip.")
    ] = 8
    spike_sensitivity: Annotated[
        float, Meta(gt=0, description="Above 1, smaller excursions count; below, only larger.")
    ] = 1.0
    rollback_steps: Annotated[
        int, Meta(ge=0, description="Steps before a spike's onset that are taken to be part of it.")
    ] = 2
    lower_lr_factor: Annotated[
        float, Meta(gt=0, lt=1, description="For lower-lr: the share of the rate that is left.")
    ] = 0.1
    lower_lr_steps: Annotated[
        int, Meta(ge=0, description="For lower-lr: how long it lasts beyond the spike's steps.")
    ] = 100
    max_rollbacks: Annotated[
        int, Meta(ge=0, description="Rollbacks at one place before the run stops for a person.")
    ] = 2
    compare_every_steps: Annotated[
        int, Meta(ge=0, description="Steps between comparisons of replicas' parameters. 0: never.")
    ] = 100
    audit: Annotated[bool, Meta(description="Have hosts repeat samples of one another's work.")] = (
        True
    )
    self_test: Annotated[
        bool, Meta(description="With audits: test each chip's matrix products after every step.")
    ] = True
    check_state: Annotated[
        bool, Meta(description="Look for flipped bits in weights and moments that have no replica.")
    ] = True
    audit_every_steps: Annotated[
        int, Meta(ge=0, description="Steps between audits. 0: 10 to 250, by their cost.")
    ] = 0


class Hardware(Section, frozen=True, kw_only=True):
    poll_seconds: Annotated[
        float, Meta(ge=0.01, description="Between looks for Xid errors. Counters: 15 times this.")
    ] = 2.0
    check_command: Annotated[
        str, Meta(description="The site's health check, for /bin/sh. A failure drains the host.")
    ] = ""
    check_every_seconds: Annotated[
        float, Meta(ge=0.01, description="Between runs of the check command.")
    ] = 300.0
    check_timeout_seconds: Annotated[
        float, Meta(gt=0, description="A check that takes longer is killed, and drains nothing.")
    ] = 60.0
    xid_drain: Annotated[
        tuple[int, ...], Meta(description="Xids that drain a host, whatever the default.")
    ] = ()
    xid_restart: Annotated[
        tuple[int, ...], Meta(description="Xids that restart the workers, whatever the default.")
    ] = ()
    xid_note: Annotated[
        tuple[int, ...], Meta(description="Xids that are only recorded, whatever the default.")
    ] = ()


class Export(Section, frozen=True, kw_only=True):
    tensorboard: Annotated[
        bool, Meta(description="Write TensorBoard events to <run.dir>/export/tensorboard.")
    ] = False
    wandb_project: Annotated[
        str, Meta(description="Log to this Weights & Biases project. Empty: none.")
    ] = ""
    prometheus_port: Annotated[
        int, Meta(ge=0, le=65535, description="Serve /metrics on the controller's host. 0: do not.")
    ] = 0
    prometheus_address: Annotated[
        str, Meta(description="Where it listens. 0.0.0.0 lets other hosts in, with no password.")
    ] = "127.0.0.1"


class Alerts(Section, frozen=True, kw_only=True):
    webhook_from: Annotated[
        str, Meta(description="A file, or env:NAME, that holds a Slack-compatible webhook's URL.")
    ] = ""
    command: Annotated[
        tuple[str, ...], Meta(description="Run for each alert, with its text on stdin. No shell.")
    ] = ()
    max_checkpoint_age_hours: Annotated[
        float, Meta(ge=0, description="Page after this long with no new checkpoint. 0: never.")
    ] = 3.0
    ping_from: Annotated[
        str, Meta(description="A file, or env:NAME, with a URL to get while the controller lives.")
    ] = ""
    ping_every_seconds: Annotated[float, Meta(ge=0.01, description="Between pings.")] = 60.0


class Assume(Section, frozen=True, kw_only=True):
    """What `plan` and `simulate` take the cluster to be. A real run reads none of these keys."""

    chip_flops: Annotated[float, Meta(gt=0, description="A chip's peak FLOP/s.")] = 1e15
    mfu: Annotated[float, Meta(gt=0, le=1, description="The share of that peak in use.")] = 0.4
    step_seconds: Annotated[
        float, Meta(ge=0, description="The time of the largest step. 0: from the model's FLOPs.")
    ] = 0.0
    chip_memory_gb: Annotated[float, Meta(gt=0, description="A chip's memory.")] = 80.0
    chip_mtbf_hours: Annotated[
        float, Meta(gt=0, description="Hours of one chip for each interruption of the job.")
    ] = 50_000.0
    stall_seconds: Annotated[
        float, Meta(ge=0, description="What one snapshot costs the training.")
    ] = 0.002
    restart_seconds: Annotated[
        float, Meta(ge=0, description="From the order to restart until training goes on.")
    ] = 60.0
    repair_hours: Annotated[
        float, Meta(gt=0, description="Until a host that failed can be used again.")
    ] = 24.0
    peer_gb_per_second: Annotated[
        float, Meta(gt=0, description="From one host to its peer, beside the training.")
    ] = 10.0
    store_gb_per_second: Annotated[
        float, Meta(gt=0, description="Into the store, from all hosts together.")
    ] = 100.0
    spare_confidence: Annotated[
        float, Meta(gt=0, le=0.999999, description="The share of failures that must find a spare.")
    ] = 0.999
    runtime_memory_gb: Annotated[
        float, Meta(ge=0, description="Of a chip's memory, for CUDA, NCCL, audits and fragments.")
    ] = 10.0
    parameters: Annotated[
        float, Meta(ge=0, description="The size of your own script's model. 0: that of [model].")
    ] = 0.0
    snapshot_bytes_per_parameter: Annotated[
        float, Meta(gt=0, description="What your own script saves. Needs assume.parameters.")
    ] = 12.0


class Simulate(Section, frozen=True, kw_only=True):
    """What `simulate` assumes beyond [assume]. A real run reads none of these keys."""

    causes: Annotated[
        Literal["llama3", "crashes"],
        Meta(description="With no trace: Llama 3's mix of faults, or only workers that crash."),
    ] = "llama3"
    trace_hosts: Annotated[
        int, Meta(ge=1, description="The size of the cluster that the trace is of.")
    ] = 400
    spikes_per_day: Annotated[
        float, Meta(ge=0, description="Batches that ruin the loss until they are skipped.")
    ] = 0.2
    slowdown: Annotated[
        float, Meta(gt=0, le=100, description="How much longer a straggler takes over a step.")
    ] = 0.1
    peer_loss_fraction: Annotated[
        float, Meta(ge=0, le=1, description="With no trace: dead hosts that take their peer along.")
    ] = 0.05
    reboot_fraction: Annotated[
        float, Meta(ge=0, le=1, description="Dead hosts that reboot, which ends their Slurm step.")
    ] = 0.5
    agent_start_seconds: Annotated[
        float, Meta(ge=0, description="For srun, an agent's imports and its preflight.")
    ] = 60.0
    audit_step_fraction: Annotated[
        float, Meta(ge=0, le=100, description="How much longer an audited step takes.")
    ] = 0.048
    job_hours: Annotated[
        float, Meta(ge=0, description="The time limit, at which the job requeues. 0: none.")
    ] = 0.0


class Origin(Struct, kw_only=True):
    """How a Config was asked for. With it, a resume tells a change from a key left out."""

    source: str = ""  # the file or preset; empty for a Config that was made in code
    lines: dict[str, str] = {}  # what the source says of each key that it names
    overridden: set[str] = set()
    has_default_dir: bool = False


class Config(Section, frozen=True, kw_only=True, dict=True):
    """A run's whole configuration. `Config.load` builds one as the command line does."""

    faults: Annotated[
        tuple[str, ...], Meta(description='Fire drills, such as "kill-worker:rank=1,step=20".')
    ] = ()
    phases: Annotated[
        tuple[Phase, ...],
        Meta(
            description="Each [[phases]] table changes the data or the batch from its start_step."
        ),
    ] = ()
    run: Run = Run()
    model: Model = Model()
    parallel: Parallel = Parallel()
    train: Train = Train()
    data: Data = Data()
    cluster: Cluster = Cluster()
    slurm: Slurm = Slurm()
    checkpoint: Checkpoint = Checkpoint()
    health: Health = Health()
    numerics: Numerics = Numerics()
    hardware: Hardware = Hardware()
    export: Export = Export()
    alerts: Alerts = Alerts()
    assume: Assume = Assume()
    simulate: Simulate = Simulate()

    @cached_property
    def origin(self) -> Origin:
        """Internal. It is no part of the config's value, so a copy starts with a blank one."""
        return Origin()

    @staticmethod
    def load(source: str, *overrides: str) -> "Config":
        """Reads a TOML file or a preset, then applies `key=value` overrides."""
        from slurmft.config.loading import load

        return load(source, overrides)
