"""Plays a first start, a warm zygote and later starts of each script that it is given.

It prints, for each, what the zygote held, and what ranks 0 and 1 got with it and without it.
"""

import json
import os
import sys

import msgspec

import slurmft.train.loop  # noqa: F401  (as a zygote has)
from slurmft.worker.imports import Environment, Held, Import, Learner


def in_child(work):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writer, msgspec.json.encode(work()))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        data = answer.read()
    os.waitpid(pid, 0)
    return json.loads(data)


def play(script):
    def start(rank, prepare=lambda environment: None):
        environment = Environment(["RANK"])
        os.environ["RANK"] = str(rank)
        prepared, names = prepare(environment), {"rank": rank}
        exec("import os, sys, random, torch\n" + script, names)
        return prepared, names["result"]

    def zygote():
        held = Held()
        for wanted in lesson:
            held.add(wanted)
        held.hide()
        return len(held), [in_child(lambda rank=rank: worker(held, rank)) for rank in (0, 1)]

    def worker(held, rank):
        refusals = []
        result = start(rank, lambda found: held.serve(found, lambda: refusals.append(1)))[1]
        return result, len(refusals)

    lesson = msgspec.convert(in_child(lambda: start(0, Learner)[0].imports), list[Import])
    count, warm = in_child(zygote)
    cold = [in_child(lambda rank=rank: start(rank)[1]) for rank in (0, 1)]
    refused = [refusals for _, refusals in warm]
    return {"held": count, "warm": [result for result, _ in warm], "cold": cold, "refused": refused}


sys.path.append(sys.argv[1])
played = {name: play(script) for name, script in json.load(sys.stdin).items()}
print(json.dumps(played))
