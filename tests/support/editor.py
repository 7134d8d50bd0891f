"""The scripted editor of the examples."""

import re
import runpy
from pathlib import Path

_script = runpy.run_path(str(Path(__file__).parents[2] / "examples/editor.py"))
Editor, work = _script["Editor"], _script["work"]


def editor_of(server):
    found = (re.search(r"(http://\S+)/v1", line) for line in server.stdout)
    return Editor(next(filter(None, found))[1])
