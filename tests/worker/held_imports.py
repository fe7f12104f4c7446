"""Plays each script that it is given as a plain process does, and from a warm zygote.

It prints, for each, the imports that the zygote held, and what ranks 0 and 1 got either way.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import slurmft.train.loop  # noqa: F401  (as a zygote has)
from slurmft.worker import imports, main
from slurmft.worker.rank_variables import RankVariables


def play(script):
    run_script = partial(main.run_script, script)

    def record(**found):
        with (folder / "results").open("a") as results:
            print(json.dumps(found), file=results)

    def fork(work):
        if (pid := os.fork()) == 0:
            try:
                work()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(0)
        os.waitpid(pid, 0)

    def cold(rank):
        os.environ["RANK"] = rank
        run_script()
        record(way="cold", result=sys.modules["__main__"].result)

    def serve(variables):
        for rank in "01":
            if (pid := os.fork()) == 0:
                variables.fill({"RANK": rank})
                os.environ["RANK"] = rank
                return
            os.waitpid(pid, 0)
        os._exit(0)

    def warm():
        variables = RankVariables(["WORLD_SIZE", "RANK"])
        record(way="held", result=(fit := imports.find_fit(run_script, variables)))
        imports.pause_after(fit, partial(serve, variables)) if fit else serve(variables)
        run_script()
        record(way="warm", result=sys.modules["__main__"].result)

    (folder / "results").write_text("")
    for work in (partial(cold, "0"), partial(cold, "1"), warm):
        fork(work)
    played = {"cold": [], "warm": [], "held": []}
    for found in map(json.loads, (folder / "results").read_text().splitlines()):
        played[found["way"]].append(found["result"])
    return played


folder = Path(sys.argv[1])
sys.path.append(str(folder / "site-packages"))
print(json.dumps({name: play(script) for name, script in json.load(sys.stdin).items()}))
