"""Adapters of robot simulators, one file each.

This package also runs in a simulator's own interpreter, which may be Python 3.8 without torch or
Etude. So it needs only NumPy, imports relatively, and imports a simulator only to open it.
"""
