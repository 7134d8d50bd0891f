"""What one machine has. Run as a module it prints that, so any interpreter can be asked."""

import json
import os
import platform
import sys
from importlib import metadata, util
from typing import Any

from etude.envs.pool import available_cores


def look() -> dict[str, Any]:
    found = {"accelerator": "cpu", "devices": 0, "vendor": "CPU", "problems": []}
    if util.find_spec("torch") is not None:  # a simulator's interpreter may do without
        from etude.core import devices

        row, count = devices.detect()
        problems = [problem for other in devices.ACCELERATORS if (problem := other.problem())]
        found = {
            "accelerator": row.name,
            "devices": 0 if row.name == "cpu" else count,
            "vendor": row.vendor,
            "problems": problems,
            "visible": {name: os.environ[name] for name in row.visible if name in os.environ},
        }
    return found | {
        "cores": available_cores(),
        "python": platform.python_version(),
        "etude": sys.modules["etude"].__version__,
        "ray": metadata.version("ray"),
    }


if __name__ == "__main__":
    print(json.dumps(look()))
