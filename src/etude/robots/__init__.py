"""Hardware, and the safety that every command to it passes through. It needs no torch.

These names are for writing a driver.
"""

from etude.robots.parts import Arm, Camera, DeviceError, Gripper, Intent, Joint, Teleoperator

__all__ = ["Arm", "Camera", "DeviceError", "Gripper", "Intent", "Joint", "Teleoperator"]
