"""LeRobot data sets without the lerobot package: reads v2.1 and v3.0, and writes v3.0."""

from etude.data.lerobot.dataset import Dataset
from etude.data.lerobot.writer import Writer

__all__ = ["Dataset", "Writer"]
