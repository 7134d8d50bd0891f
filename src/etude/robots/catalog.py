"""The drivers' names, and how an entry of a recipe becomes a part."""

import inspect
from typing import Any, cast

from pydantic import create_model

from etude.core import registry
from etude.core.config import validate
from etude.core.errors import InputError, suggest
from etude.robots.config import ArmEntry, CameraEntry, Entry
from etude.robots.parts import Arm, Camera, Gripper, Teleoperator

DRIVERS: dict[type, dict[str, str]] = {
    Arm: {
        "mujoco": "arms.mujoco:MujocoArm",
        "franka": "arms.franka:Franka",
        "so101": "arms.so101:SO101",
        "piper": "arms.piper:Piper",
        "turtle2": "arms.turtle2:Turtle2",
        "dos-w1": "arms.dos_w1:DosW1",
        "gim": "arms.gim:GimArm",
    },
    Gripper: {
        "franka-hand": "grippers.franka_hand:FrankaHand",
        "robotiq": "grippers.robotiq:Robotiq",
    },
    Camera: {
        "mujoco": "cameras.mujoco:MujocoCamera",
        "realsense": "cameras.realsense:RealSense",
        "zed": "cameras.zed:Zed",
        "lumos": "cameras.lumos:Lumos",
        "uvc": "cameras.uvc:Uvc",
    },
    Teleoperator: {
        "keyboard": "teleop.keyboard:Keyboard",
        "gello": "teleop.gello:Gello",
        "leader": "teleop.leader:Leader",
        "dos-w1-leader": "teleop.dos_w1_leader:DosW1Leader",
        "spacemouse": "teleop.spacemouse:SpaceMouse",
        "pico": "teleop.pico:Pico",
    },
}
_ENTRIES: dict[type, type[Entry]] = {Arm: ArmEntry, Camera: CameraEntry}


def read(kind: Any, keys: dict[str, Any], where: str) -> tuple[Any, Any]:
    """Return the driver's class, and the entry with its keys checked."""
    name, known = str(keys.get("driver", "")), DRIVERS[kind]
    if ":" not in name and name not in known:
        raise InputError(
            f"{where}.driver={name or 'null'} is no driver. {suggest(name, known)} Name one of "
            "your own as module:Class."
        )
    reference = name if ":" in name else f"etude.robots.{known[name]}"
    driver = registry.import_object(reference, f"{where}.driver")
    if not (inspect.isclass(driver) and issubclass(driver, kind)) or inspect.isabstract(driver):
        raise InputError(
            f"{where}.driver={name} must subclass etude.robots.{kind.__name__}, with the methods "
            f"{', '.join(sorted(kind.__abstractmethods__))}."
        )
    bases: Any = _ENTRIES.get(kind, Entry), cast(Any, driver).Config
    try:
        return driver, validate(create_model("Entry", __base__=bases), keys)
    except InputError as error:
        listed = f"Its keys are {', '.join(dict(bases[0].model_fields | bases[1].model_fields))}."
        said = str(error).replace("`etude recipes NAME` lists the keys.", listed)
        raise InputError(f"In {where}: {said}") from None


def build(kind: Any, keys: dict[str, Any], where: str) -> Any:
    driver, entry = read(kind, keys, where)
    return driver(entry)
