"""Chooses how to draw without a screen. Call it before the simulator is imported."""

from __future__ import annotations

import ctypes
import glob
import os
import shlex
import sys

from .base import SimError

OPENGL_HINT = "Install EGL and Mesa, on Debian with `apt install libegl1 libgl1-mesa-dri`."
_EGL_DRIVERS = ("/usr/share/glvnd/egl_vendor.d", "/etc/glvnd/egl_vendor.d")
_VULKAN_DRIVERS = ("/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d")
_GPUS = ("/dev/dri/render*", "/dev/nvidiactl")


def _loads(*names: str) -> bool:
    for name in names:
        try:
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
            return True
        except OSError:
            pass
    return False


def _files(folders: tuple[str, ...], pattern: str = "*.json") -> list[str]:
    return [path for folder in folders for path in sorted(glob.glob(f"{folder}/{pattern}"))]


def opengl_kind() -> str | None:
    """Return egl or osmesa, "" where a window will do, or None if nothing can draw."""
    if os.environ.get("MUJOCO_GL"):
        return os.environ["MUJOCO_GL"]
    if sys.platform != "linux" or os.environ.get("DISPLAY"):
        return ""
    named = any(name.startswith("__EGL_VENDOR_LIBRARY") for name in os.environ)
    if (named or _files(_EGL_DRIVERS)) and _loads("libEGL.so.1"):
        return "egl"
    return "osmesa" if _loads("libOSMesa.so.8", "libOSMesa.so.6") else None


def use_opengl(*, needed: bool = True) -> str:
    """Tell MuJoCo and PyOpenGL what to draw with, and return its name."""
    kind = opengl_kind()
    if kind is None and needed:
        raise SimError(f"Cameras need OpenGL, and there is neither EGL nor OSMesa. {OPENGL_HINT}")
    if kind in ("egl", "osmesa"):
        os.environ.setdefault("MUJOCO_GL", kind)
        os.environ.setdefault("PYOPENGL_PLATFORM", kind)
    return kind or ""


def _lavapipe_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(f"{cache}/etude/lavapipe")


def vulkan_hint() -> str:
    return (
        "Install your GPU's Vulkan driver, or the software one with `micromamba create -y -p "
        f"{shlex.quote(_lavapipe_home())} -c conda-forge mesa-lavapipe`. Debian 12's is too old."
    )


def use_vulkan() -> None:
    """Choose the software driver, unless one has been named or there is a graphics device."""
    named = any(os.environ.get(name) for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"))
    if named or sys.platform != "linux" or any(map(glob.glob, _GPUS)):
        return
    homes = (_lavapipe_home(), sys.prefix, os.environ.get("CONDA_PREFIX", sys.prefix))
    software = _files((*(f"{home}/share/vulkan/icd.d" for home in homes), *_VULKAN_DRIVERS), "lvp*")
    if not software:
        raise SimError(f"Cameras need Vulkan, and there is no driver for it. {vulkan_hint()}")
    os.environ["VK_ICD_FILENAMES"] = software[0]
