"""`python FOLDER` runs this package without Etude, wherever the folder has been copied to."""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    folder = os.path.dirname(os.path.abspath(__file__))
    # Its files are named after the simulators, and would be imported in their place.
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != folder]
    package = sys.modules["etude_sims"] = types.ModuleType("etude_sims")
    package.__path__ = [folder]
    importlib.import_module("etude_sims.guest").main()
