"""The keys of `etude serve` for a policy."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from etude.core.config import Config, fields, text_keys, validate
from etude.core.errors import InputError, suggest
from etude.core.recipe import Draft


class ServeConfig(Config):
    host: str = "127.0.0.1"
    """Where it listens. Any address but loopback needs a token in ETUDE_SERVE_TOKEN."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes any that is free."""
    max_bytes: PositiveInt = 2**24
    """Larger requests are refused."""
    max_clients: PositiveInt = 256
    """Open WebSockets and HTTP requests. Further ones get status 429."""
    batch_size: PositiveInt = 16
    """The most observations of waiting requests that go through the network together."""
    reload_every: float = Field(2.0, ge=0, le=1e6)
    """Seconds between looks at the model on disk. With 0 it is reloaded only on request."""
    threads: PositiveInt | Literal["auto"] = "auto"
    """Of torch on the CPU. auto is one for a small network."""
    keys: dict[str, list[str]] = {}  # noqa: RUF012 - pydantic copies it
    """For a camera, state or instruction, the request's key. Several are put end to end."""

    @field_validator("keys", mode="before")
    @classmethod
    def _split(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {k: v.split(",") if isinstance(v, str) else v for k, v in keys.items()}


class Settings(Config):
    device: str = "auto"
    serve: ServeConfig = ServeConfig()


def read_settings(overrides: Mapping[str, Any]) -> Settings:
    draft, known = Draft("serve"), [key for key, _, _ in fields(Settings)]
    draft.update(overrides)
    for key in draft.values:
        if key != "serve" and not f"{key}.".startswith(tuple(f"{name}." for name in known)):
            hint = suggest(f"serve.{key}" if f"serve.{key}" in known else key, known)
            raise InputError(f"The server of a policy has no key '{key}'. {hint}")
    return validate(Settings, draft.resolve(text_keys(Settings)))
