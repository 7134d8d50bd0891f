"""Reads and saves the JSON files that hold calibrations."""

import itertools
import json
from pathlib import Path
from typing import Any

from etude.core.config import C, Config, validate
from etude.core.disk import write_bytes
from etude.core.errors import InputError
from etude.core.text import read_text

FORMAT = 1


def load(name: str, cls: type[C]) -> C:
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(
            f"There is no calibration at {path}. Correct `calibration`, or calibrate the device "
            "with `etude robot calibrate`."
        )
    fix = "Set `calibration` to this device's file, or calibrate it again."
    try:
        data: Any = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON. {fix}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a calibration. {fix}")
    if (version := data.pop("format", FORMAT)) != FORMAT:  # LeRobot's files have none
        raise InputError(
            f"{path} has format {version!r}, and this Etude reads {FORMAT}. Upgrade Etude."
        )
    if missing := [k for k, f in cls.model_fields.items() if f.is_required() and k not in data]:
        raise InputError(f"{path} lacks '{missing[0]}'. {fix}")
    try:
        return validate(cls, data)
    except InputError as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]} {fix}") from None


def save(name: str, calibration: Config) -> str:
    """Write the file whole or not at all. An earlier `arm.json` is kept as `arm.1.json`."""
    path = Path(name).expanduser()
    text = json.dumps({"format": FORMAT, **calibration.model_dump()}, indent=2) + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            spares = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
            write_bytes(next(spare for spare in spares if not spare.exists()), path.read_bytes())
        write_bytes(path, text.encode())
    except OSError as error:
        raise InputError(
            f"Can't save {path}: {error.strerror}. Set `calibration` to a file that you may write."
        ) from None
    return str(path)
