import subprocess
import sys

PROGRAM = """
import resource
from slurmft.control.process.server import make_room
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 512))
make_room(200)
print(len([open("/dev/null") for _ in range(400)]))
make_room(2100)
"""


def test_the_soft_limit_on_open_files_is_raised_and_a_low_hard_one_is_named():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout == "400\n"
    assert "2,100 hosts needs 2,356 open files, and may have 512" in done.stderr
