"""The `agent` section of a recipe."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from etude.agents.tools.config import ToolsConfig


class AgentConfig(ToolsConfig):
    free = ("concurrency", "patience")

    name: str = "tools"
    """tools, search-r1, rstar2, calc-x, wideseek, a registered name or module:function."""
    max_turns: PositiveInt = 8
    """Replies of the model to one agent. Each has up to rollout.max_new_tokens."""
    max_tokens: PositiveInt | None = None
    """Tokens that one agent may sample in all its turns; null sets no limit of its own."""
    max_context: int | None = Field(None, ge=2)
    """Tokens of a conversation, with its prompt and its tools' results; null is the model's."""
    max_time: PositiveFloat | None = None
    """Seconds for an episode, waiting for the model included; null sets no limit."""
    max_calls: PositiveInt = 8
    """Calls of tools in one reply. Further ones get an error."""
    max_agents: PositiveInt = 32
    """Sub-agents in one episode."""
    sub_turns: PositiveInt | None = None
    """Replies to one sub-agent; null is max_turns."""
    concurrency: PositiveInt = 256
    """Episodes in flight."""
    patience: NonNegativeFloat = 0.1
    """Seconds for which decoding waits for tools. If none takes longer, a run repeats exactly."""

    def turns(self, *, sub: bool = False) -> int:
        return (self.sub_turns if sub else None) or self.max_turns

    def most_tokens(self, in_a_turn: int, *, sub: bool = False) -> int:
        most = self.turns(sub=sub) * in_a_turn
        return min(self.max_tokens or most, most)
