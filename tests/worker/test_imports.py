"""A worker from a warm zygote gets what a process of its own would, whatever the imports do."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

LIBC = "import ctypes; getenv = ctypes.CDLL(None).getenv; getenv.restype = ctypes.c_{}_p\n"
LIBRARIES = {
    "plain/__init__": "import os; LEVEL = os.environ.get('LEVEL'); FLAG = 1; TABLE = {'k': 1}",
    "plain/late": "import plain; FLAG = plain.FLAG",
    "plain/tool": "import plain.late; result = open('marks', 'a').write('x'); import last",
    "last": "",
    "overwrites": "import plain; plain.FLAG = 1; plain.TABLE['k'] = 7",
    "patches": "import torch; torch.relu = lambda x: x",
    "sets": "import os; os.environ['LEVEL'] = 'library'",
    "ranked": "import os; RANK = os.getenv('RANK', '0')",
    "copies": "import os; ALL = dict(os.environ)",
    "ranked_in_c": LIBC.format("char") + "FIRST = getenv(b'RANK') != b'1'",
    "points_in_c": LIBC.format("void") + "RANK = getenv(b'RANK'); getenv(b'RANKS')",
    "sets_the_rank": "import os; os.environ['RANK'] = '5'",
    "draws": "import torch; torch.rand(1)",
    "seeds": "import random; random.seed(3)",
    "own_generator": "import random; GENERATOR = random.Random()",
    "own_state": "import numpy; STATE = numpy.random.RandomState()",
    "global_state": "import numpy; STATE = numpy.random.random.__self__",
    "named": "import types, uuid; RUN = types.SimpleNamespace(id=uuid.uuid4())",
    "dated": "import collections, datetime; T = collections.OrderedDict(a=datetime.datetime.now())",
    "threaded": "import threading, time\n"
    "threading.Thread(target=time.sleep, args=[60], daemon=True, name='mine').start()",
    "opens": "FILE = open(__file__)",
    "plugs_in": "import marking",
}
MARK = "open('marks', 'a').write('x')"
OWN_MODULES = {
    "helpers": "import logging, plain, torch\nfrom dataclasses import dataclass, field\n"
    "log = logging.getLogger(__name__)\n"
    "@dataclass(frozen=True)\nclass Options:\n    size: int = field(default=3)\n"
    f"class Model(torch.nn.Module):\n    def forward(self):\n        {MARK}\n"
    f"try:\n    import absent\nexcept ImportError:\n    absent = None\n"
    f"if __name__ == '__main__':\n    {MARK}",
    "marking": MARK,
    "subclassing": f"class A:\n    def __init_subclass__(cls):\n        {MARK}\nclass B(A): pass",
}
# Each script, and the imports that the zygote should hold.
SCRIPTS = {
    "a large library": (
        "from transformers import LlamaConfig, LlamaForCausalLM; import last\n"
        "torch.manual_seed(1)\n"
        "sizes = dict(hidden_size=8, num_attention_heads=2, intermediate_size=8, vocab_size=4)\n"
        "config = LlamaConfig(num_hidden_layers=1, **sizes)\n"
        "result = LlamaForCausalLM(config)(torch.tensor([[1]])).logits.tolist()",
        None,
    ),
    "own modules between": ("import helpers, last; result = helpers.Options().size", "plain last"),
    "a variable set first": (
        "os.environ['LEVEL'] = 'x'; import plain; result = plain.LEVEL",
        "plain",
    ),
    "a switch set between": (
        "import plain; plain.FLAG = 2; import plain.late; result = plain.late.FLAG",
        "plain plain.late",
    ),
    "settings that an import overwrites": (
        "import plain; plain.FLAG = plain.TABLE['k'] = 2; import overwrites\n"
        "result = plain.FLAG, plain.TABLE",
        "plain overwrites",
    ),
    "a name taken before a patch": (
        "from torch import relu; import patches\n"
        "result = [f(torch.tensor(-1)).item() for f in (relu, torch.relu)]",
        "patches",
    ),
    "a library that sets": (
        "early = os.getenv('LEVEL'); import sets; result = early, os.getenv('LEVEL')",
        "sets",
    ),
    "the rank": ("import plain, ranked; result = ranked.RANK", "plain"),
    "a copy of the environment": ("import plain, copies; result = copies.ALL['RANK']", "plain"),
    "fsspec's copy": (
        "os.environ['FSSPEC_A_B'] = 'c'; import fsspec; result = fsspec.config.conf['a']",
        "fsspec",
    ),
    "the rank in compiled code": ("import plain, ranked_in_c as c; result = c.FIRST", "plain"),
    "the rank's address": (
        "import ctypes, points_in_c as c; result = ctypes.string_at(c.RANK).decode()",
        "points_in_c",
    ),
    "the rank set": ("import sets_the_rank; result = os.environ['RANK']", ""),
    "a branch on the rank": (
        "import plain\nif os.environ['RANK'] == '1': plain.FLAG = 2\n"
        "import plain.late; result = plain.late.FLAG",
        "plain",
    ),
    "a draw": ("import draws; result = 0", ""),
    "a library that seeds": ("import seeds; result = random.random()", ""),
    "an unseeded generator": ("import plain, own_generator, last; result = 0", "plain"),
    "an unseeded RandomState": ("import global_state, own_state; result = 0", "global_state"),
    "an id of its own": ("import plain, named; result = 0", "plain"),
    "the time": ("import plain, dated; result = 0", "plain"),
    "a thread": ("import threaded, threading; result = threading.active_count()", ""),
    "an open file": ("import opens; result = opens.FILE.read()", ""),
    "a call": (f"import plain; result = {MARK}; import last", "plain"),
    "a call in a module": ("import plain, marking, last; result = 0", "plain"),
    "a call from a class": ("import plain, subclassing, last; result = 0", "plain"),
    "a library that loads a module": ("import plain, plugs_in; result = 0", "plain"),
    "an archive": ("sys.path.append('own.zip'); import plain, zipped, last; result = 0", "plain"),
    "an installed module": (["-m", "plain.tool"], "plain plain.late"),
}
MARKING = 6  # The last scripts write a mark, which no trial and no zygote may do.


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    (folder / "site-packages" / "plain").mkdir(parents=True)
    for name, source in LIBRARIES.items():
        (folder / "site-packages" / f"{name}.py").write_text(source)
    for name, source in OWN_MODULES.items():
        (folder / f"{name}.py").write_text(source)
    with zipfile.ZipFile(folder / "own.zip", "w") as archive:
        archive.writestr("zipped.py", MARK)
    commands = {}
    for name, (script, _) in SCRIPTS.items():
        commands[name] = [f"{name}.py"] if isinstance(script, str) else script
        (folder / f"{name}.py").write_text(f"import os, sys, random, torch\n{script}")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("held_imports.py"), folder],
        input=json.dumps(commands),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        cwd=folder,
    )
    *explanations, results = done.stdout.splitlines()
    return json.loads(results), dict(zip(SCRIPTS, explanations, strict=True)), folder


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gets_what_it_would_without_a_warm_zygote(played, name):
    found, explanation, expected = played[0][name], played[1][name], SCRIPTS[name][1]
    assert found["warm"] == found["cold"] and len(found["cold"]) == 2
    (held,) = found["held"]
    assert held[-1:] == ["last"] if expected is None else held == expected.split(), explanation


def test_only_the_ranks_run_what_reaches_outside_the_process(played):
    _, explanations, folder = played
    assert (folder / "marks").read_text() == "x" * 4 * MARKING
    assert explanations["a call"].endswith(f"plain, since then it runs {folder / 'a call.py'}:2")
