import shutil
import sys
import types
from pathlib import Path

import pytest
from support.sims import UPSTREAM

from etude.sims import guest


@pytest.fixture
def toy(monkeypatch):
    """Have `pusht/TASK` be the toy, here and in other interpreters. Return the folder for those."""
    folder = Path("copied/sims").absolute()
    shutil.copytree(Path(guest.__file__).parent, folder)
    shutil.copy(UPSTREAM / "toy.py", folder / "pusht.py")
    monkeypatch.setattr(guest, "__file__", str(folder / "guest.py"))
    module = types.ModuleType("etude.sims.pusht")
    module.__package__ = "etude.sims"
    exec((UPSTREAM / "toy.py").read_text(), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return folder
