"""The page of a real job that waits, runs and is requeued, in a browser on the login node."""

import json
import re
import shutil

from playwright.sync_api import expect

from tests.report.browser import a_browser, look, new_page, visit
from tests.slurm.job import Job
from tests.support import wait_for

ONE_RANK = ("parallel.pp=1", "parallel.dp=1", "cluster.spares=0")


def test_a_job_that_is_queued_held_running_and_requeued(cluster, tmp_path):
    job = Job(cluster)
    (script := job.folder / "plain.py").write_text("import time\ntime.sleep(3600)\n")
    job.submit(
        ["demo", f"run.dir={job.path}", *ONE_RANK, "slurm.options=--begin=now+1hour", "--", script]
    )
    (program := tmp_path / "chromium").write_text(
        f'#!/bin/sh\nexec {cluster.on_login_network()} {shutil.which("chromium")} "$@"\n'
    )
    program.chmod(0o755)
    printed = job.folder / "printed"
    serve = f"python -m slurmft dashboard {job.id} >{printed} 2>&1 & echo $!"
    server = cluster.user("sh", "-c", serve).stdout.strip()
    try:
        url = wait_for(lambda: re.search(r"http://\S+\n", printed.read_text()), "the address")[0]
        with a_browser(program) as browser, new_page(browser) as page:
            visit(page, url.strip())
            watch(page, cluster, job)
            assert not page.errors
    finally:
        cluster.kill("head", server)
        cluster.admin("scontrol", "update", "PartitionName=main", "State=UP")


def watch(page, cluster, job):
    attention = page.locator("#attention")
    expect(attention).to_contain_text(f"Job {job.id} waits in the queue")
    expect(attention).to_contain_text("No action needed")
    expect(page).to_have_title(re.compile("^Queued"))
    look(page, "queued")
    (row,) = (r for r in json.loads(job.slurmft("list", "--json")) if r["job_id"] == job.id)
    assert (row["state"], row["directory"]) == ("starting", str(job.path))

    cluster.user("scontrol", "hold", job.id)
    expect(attention).to_contain_text(f"scontrol release {job.id}")
    cluster.user("scontrol", "release", job.id)
    cluster.admin("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    expect(page.locator("#state")).to_have_text("running")
    expect(page.locator("#no-curves")).to_contain_text("use a slurmft.Worker")
    expect(page.locator("#tiles section").first).to_contain_text("unknown")

    # A partition that is down starts no job, so this one waits for as long as the test looks.
    cluster.admin("scontrol", "update", "PartitionName=main", "State=DOWN")
    cluster.admin("scontrol", "requeue", job.id)
    expect(attention).to_contain_text("the run resumes when Slurm starts the job again")
    expect(attention).to_contain_text("waits in the queue")
    expect(page).to_have_title(re.compile("^Requeued · my run"))
    expect(page.locator("#tiles")).to_contain_text("none in use")
    expect(page.locator("#causes")).to_contain_text("queue wait")
    expect(page.locator("#incidents")).to_contain_text("Requeued the job")
    look(page, "requeued")
    cluster.user("scancel", job.id)
