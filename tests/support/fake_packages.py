"""Puts stand-ins where a simulator's modules would be imported from."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import numpy as np


def provide(monkeypatch, modules):
    """Take {dotted name: its attributes}, and add the packages above each."""
    parents = {name.rsplit(".", up)[0]: {} for name in modules for up in range(name.count(".") + 1)}
    for name, attributes in (parents | modules).items():
        module = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)


def spot(height, width, up):
    """Draw an upright image of a blob, which is at the top when `up` is 1 and the bottom at 0."""
    rows = np.exp(-(((np.linspace(1, 0, height) - up) / 0.2) ** 2))
    return np.tile(np.uint8(255 * rows)[:, None, None], (1, width, 3))
