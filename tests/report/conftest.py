import math
import os
import time

import pytest

from bench.dashboard import Generated

MARKUP = "<img src=x onerror=window.pwned=1></script><b>\x1b[31m&amp;"


def publish_for_long(made):
    """However long a test takes, the run does not seem to have gone quiet."""
    made.publish()
    os.utime(made.run.summary_file, (time.time() + 3600,) * 2)


@pytest.fixture
def made_up(tmp_path):
    """A live run at step 1,000, whose steps 601 to 700 and 801 to 810 were rolled back once."""
    run = Generated(tmp_path / "<img src=x onerror=window.pwned=1> & $title", 2000, 60)
    run.train(300)
    run.fail("hang", text=MARKUP)
    run.train(400, spoil=50.0)
    run.fail("loss_spike", 100)
    run.train(210, spoil=math.nan)
    run.fail("nan", 10)
    run.train(200)
    publish_for_long(run)
    return run
