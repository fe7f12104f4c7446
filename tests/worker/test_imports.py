import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

LIBRARIES = {
    "plain/__init__": "import os; LEVEL = os.environ.get('LEVEL'); FLAG = 1",
    "plain/late": "import plain, torch; FLAG = plain.FLAG; TYPE = str(torch.get_default_dtype())",
    "ranked": "import os; RANK = os.getenv('RANK', '0')",
    "draws": "import torch; VALUE = torch.rand(1).item()",
    "seeds": "import random; random.seed(3)",
    "own_generator": "import random; GENERATOR = random.Random()",
    "sets": "import os; os.environ['LEVEL'] = 'library'",
    "threaded": "import threading, time\n"
    "threading.Thread(target=time.sleep, args=[60], daemon=True, name='mine').start()",
    "opens": "FILE = open(__file__)",
    "patches": "import torch; torch.relu = lambda x: x",
}
# Each script, and how many of its imports the zygote should hold.
SCRIPTS = {
    "plain imports, with seeding between them": (
        "early = 'plain' in sys.modules; import plain; torch.manual_seed(1)\n"
        "seen = hasattr(plain, 'late'); import plain.late\n"
        "result = early, seen, plain.late.FLAG, torch.rand(1).item()",
        2,
    ),
    "transformers": (
        "import transformers; torch.manual_seed(rank)\n"
        "sizes = dict(hidden_size=8, num_attention_heads=2, intermediate_size=8, vocab_size=4)\n"
        "config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)\n"
        "result = transformers.LlamaForCausalLM(config)(torch.tensor([[1]])).logits.tolist()",
        None,
    ),
    "a variable set first": ("os.environ['LEVEL'] = 'x'; import plain; result = plain.LEVEL", 0),
    "a switch set between": (
        "import plain; plain.FLAG = 2; import plain.late; result = plain.late.FLAG",
        1,
    ),
    "the rank": ("import ranked; result = ranked.RANK", 0),
    "a seed set first": ("torch.manual_seed(1); import draws; result = draws.VALUE", 0),
    "a library that seeds": ("random.seed(3); import seeds; result = random.random()", 0),
    "an unseeded generator": ("import own_generator; result = 0", 0),
    "a library that sets": ("result = os.getenv('LEVEL'); import sets", 0),
    "a thread": ("import threaded, threading; result = threading.active_count()", 0),
    "an open file": ("import opens; result = opens.FILE.read()", 0),
    "a patch": ("result = torch.relu(torch.tensor(-1)).item(); import patches", 0),
    "another rank sets a variable": (
        "if rank: os.environ['LEVEL'] = 'x'\nimport plain; result = plain.LEVEL",
        1,
    ),
    "another rank sets the dtype": (
        "if rank: torch.set_default_dtype(torch.double)\n"
        "import plain.late; result = plain.late.TYPE",
        1,
    ),
}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    installed = tmp_path_factory.mktemp("imports") / "site-packages"
    (installed / "plain").mkdir(parents=True)
    for name, source in LIBRARIES.items():
        (installed / f"{name}.py").write_text(source)
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("held_imports.py"), installed],
        input=json.dumps({name: script for name, (script, _) in SCRIPTS.items()}),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    *explanations, results = done.stdout.splitlines()
    return json.loads(results), "\n".join(explanations)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gets_what_it_would_without_a_warm_zygote(played, name):
    (results, explanations), (_, held) = played, SCRIPTS[name]
    found = results[name]
    assert found["warm"] == found["cold"]
    assert found["refused"] == [0, int(name.startswith("another rank"))]
    if held is None:
        assert found["held"] and "imports transformers" not in explanations
    else:
        assert found["held"] == held
