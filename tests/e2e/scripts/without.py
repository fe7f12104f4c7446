"""Runs loop.py on a torch that lacks some names: without.py FOLDER OWNER:NAME..."""

import pkgutil
import runpy
import sys
from pathlib import Path

while len(sys.argv) > 2:
    owner, name = sys.argv.pop().split(":")
    delattr(pkgutil.resolve_name(owner), name)
runpy.run_path(str(Path(__file__).with_name("loop.py")), run_name="__main__")
