import os

import pytest
from hypothesis import settings

# No test may find real credentials, ask a metadata service for some, or see a real job.
FOREIGN = ("AWS_", "AZURE_", "GOOGLE_", "SLURM")
for name in [name for name in os.environ if name.startswith(FOREIGN)]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AZURE_STORAGE_ACCOUNT_NAME="testing",
    AZURE_STORAGE_ACCOUNT_KEY="dGVzdGluZw==",
    AZURE_STORAGE_ENDPOINT="http://127.0.0.1:1",
    GOOGLE_BEARER_TOKEN="testing",
    GOOGLE_BASE_URL="http://127.0.0.1:1",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
)

pytest_plugins = ["tests.runs"]
# These import whole frameworks, which is slow and changes the process. Name the folder to run them.
collect_ignore = ["adapters"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# These start whole runs, clusters or compilers, or loop for long. The longest go first, so that
# none is left to run alone at the end.
SLOW = (
    "e2e/test_gpu_rehearsal",
    "slurm/",
    "train/test_loop",
    "e2e/",
    "sharedfs/test_run",
    "native/test_host",
    "native/test_build",
    "store/test_sanitizers",
    "store/test_s3",
    "simulation/test_simulate.py::test_leaping_leaves",
    "checkpoint/test_checkpointer.py::test_a_byte_damaged",
    "checkpoint/test_checkpointer.py::test_sigkill_before",
    "checkpoint/test_checkpointer.py::test_nothing_grows",
    "convert/test_export.py::test_a_run_starts_from",
)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: [f"tests/{name}" not in item.nodeid for name in SLOW])
    for item in items:
        if item.nodeid.startswith(tuple(f"tests/{name}" for name in SLOW)):
            item.add_marker("slow")
    if "gpu" not in config.option.markexpr:
        on_gpu = [item for item in items if item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=on_gpu)
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(scope="session", autouse=True)
def no_real_state(tmp_path_factory):
    """The tests' runs stay out of the user's `slurmft list`."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def no_real_s3():
    """A test that forgets to name its server reaches a closed loopback port, not AWS."""
    os.environ.setdefault("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
