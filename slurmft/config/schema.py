"""The config: each key with its type, default, range and doc line."""

from typing import Annotated, Literal

from msgspec import Meta

from slurmft.config.assume import Assume
from slurmft.config.data import Data
from slurmft.config.section import Section
from slurmft.config.simulate import Simulate
from slurmft.config.training import Model, Parallel, Train


class Run(Section, frozen=True, kw_only=True):
    dir: Annotated[
        str, Meta(description="Holds the journal, logs and metrics. Empty: runs/<config name>.")
    ] = ""
    seed: Annotated[
        int, Meta(ge=0, le=2**63 - 1, description="Seeds the weights, sample order and dropout.")
    ] = 0
    allow_inject: Annotated[bool, Meta(description="Accept `slurmft inject`.")] = False


class Cluster(Section, frozen=True, kw_only=True):
    ranks_per_host: Annotated[int, Meta(ge=1, le=128, description="Workers on each host.")] = 1
    spares: Annotated[int, Meta(ge=0, description="Warm hosts that wait to replace lost ones.")] = 0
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
        int, Meta(ge=0, le=256, description="Threads that copy a rank's CPU tensors. 0: automatic.")
    ] = 0
    peer_replicas: Annotated[
        int, Meta(ge=0, le=8, description="Other hosts that hold a copy of each snapshot.")
    ] = 1
    compression: Annotated[
        Literal["auto", "none", "zstd"], Meta(description="auto: none in a directory, else zstd.")
    ] = "auto"
    keep_last: Annotated[int, Meta(ge=1, description="Newest checkpoints to keep.")] = 3
    keep_daily: Annotated[bool, Meta(description="Also keep one checkpoint of each day.")] = True
    upload_timeout_seconds: Annotated[
        float, Meta(gt=0, description="A checkpoint that takes longer to write has failed.")
    ] = 1800.0
    warm_start: Annotated[
        str, Meta(description="A run or checkpoint URI whose newest state starts this new run.")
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
    start_seconds: Annotated[
        float, Meta(gt=0, description="Allowance for hosts to join, and to reach the first step.")
    ] = 1800.0
    stop_seconds: Annotated[
        float,
        Meta(gt=0, description="Allowance for workers to end a step, save on SIGTERM or die."),
    ] = 90.0
    max_restarts: Annotated[
        int, Meta(ge=0, description="Restarts in a row without progress before the run fails.")
    ] = 5
    max_host_crashes: Annotated[
        int, Meta(ge=1, description="Crashes or hangs of one host in a day that cost it its seat.")
    ] = 2
    max_cordons_per_hour: Annotated[
        int, Meta(ge=0, description="Past this, or a quarter of the hosts, none is held to blame.")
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
    audit_every_steps: Annotated[
        int, Meta(ge=0, description="Steps between audits. 0: ten, or more where that pays.")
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


class Config(Section, frozen=True, kw_only=True):
    """A run's whole configuration. `Config.load` builds one as the command line does."""

    faults: Annotated[
        tuple[str, ...], Meta(description='Fire drills, such as "kill-worker:rank=1,step=20".')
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

    @staticmethod
    def load(source: str, *overrides: str) -> "Config":
        """Reads a TOML file or a preset, then applies `key=value` overrides."""
        from slurmft.config.loading import load

        return load(source, overrides)
