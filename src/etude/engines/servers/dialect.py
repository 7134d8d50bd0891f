"""What differs between servers: their arguments, routes and fields."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from etude.engines.interface import SamplingConfig
from etude.engines.servers.client import Client

ADAPTER = "etude"


@dataclass(frozen=True)
class Setup:
    """What a server has to be able to do."""

    config: SamplingConfig
    stop_tokens: Sequence[int]
    lora_rank: int
    tied: bool
    """Whether the output layer shares the embeddings' weights."""
    on_cpu: bool
    dtype: str


@dataclass(frozen=True)
class Question:
    name: str
    tokens: Sequence[int]
    """With one placeholder for each image."""
    images: Sequence[str]
    """As data URLs."""
    seed: int
    config: SamplingConfig
    stop: Sequence[str] = ()


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[Any]
    ending: str
    """stop, length or abort."""
    prompt_length: int
    stamps: set[str]
    """Those of the weights that made it."""


class Dialect(ABC):
    name: ClassVar[str]
    package: ClassVar[str]
    module: ClassVar[str]
    health: ClassVar[str]
    key_argument: ClassVar[str]
    variables: ClassVar[dict[str, str]]
    """Those that Etude's calls rely on."""

    def __init__(self, client: Client, setup: Setup) -> None:
        self.client, self.setup = client, setup

    @abstractmethod
    def needs(self) -> list[str]:
        """Return the arguments that Etude's calls rely on, whoever starts the server."""

    def unties(self) -> bool:
        """Say whether it needs the output layer as weights of its own."""
        return False

    @abstractmethod
    def launch(self, model: Path) -> tuple[list[str], dict[str, str]]:
        """Return the further arguments and variables of a server that Etude starts.

        The client's key is not among the arguments, which every user can read.
        """

    @abstractmethod
    def require_suitable(self) -> None:
        """Raise `Refused` if a server that someone else started can't do the job."""

    @abstractmethod
    def ask(self, question: Question, meanwhile: Callable[[], None]) -> Answer: ...

    @abstractmethod
    def abort(self, name: str) -> None:
        """Have a question answered now, if the server has got it."""

    @abstractmethod
    def load_model(self, folder: Path) -> None: ...

    @abstractmethod
    def load_adapter(self, folder: Path) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Drop all that was computed with earlier weights."""

    @abstractmethod
    def stamp(self) -> str:
        """Return the label that was last put on the server's weights."""

    @abstractmethod
    def put_stamp(self, stamp: str) -> None: ...

    @abstractmethod
    def sleep(self) -> None: ...

    @abstractmethod
    def wake(self) -> None:
        """It does no harm to a server that is awake."""
