"""Recorded episodes with rewards, for offline RL and as demonstrations, from any known format."""

from etude.data.transitions.base import Episode, Transitions
from etude.data.transitions.config import TransitionsConfig
from etude.data.transitions.formats import open_transitions

__all__ = ["Episode", "Transitions", "TransitionsConfig", "open_transitions"]
