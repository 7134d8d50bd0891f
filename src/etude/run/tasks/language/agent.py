"""A language task in which an agent, rather than one reply, answers each problem."""

from typing import Any

from etude.agents.config import AgentConfig
from etude.agents.runner import Runner
from etude.agents.stage import Stage
from etude.core.batch import Batch
from etude.core.errors import InputError
from etude.run.tasks.language import episodes
from etude.run.tasks.language.recipe import LanguageRecipe
from etude.run.tasks.language.task import LanguageTask
from etude.sources.language.agents import AgentAnswerer, AgentSource
from etude.sources.language.answers import Attempt
from etude.sources.language.groups import GroupSource
from etude.sources.language.posing import Poser


class AgentRecipe(LanguageRecipe):
    agent: AgentConfig = AgentConfig()


class AgentTask(LanguageTask):
    Recipe = AgentRecipe
    stage: Any = None

    def open(self) -> dict[str, Any]:
        settled = super().open()
        if self._adopted is None:
            self.stage = Stage(self.recipe.agent, self.given.get("agent"))
        return settled

    def absolute_paths(self) -> dict[str, Any]:
        return super().absolute_paths() | self.recipe.agent.absolute_paths()

    @property
    def answerer(self) -> AgentAnswerer:
        runner = Runner(self.stage, self.policy, self.engine)
        return AgentAnswerer(runner, Poser(self.policy, self.recipe.data), self.scorer)

    def _prompt_source(self, *arguments: Any) -> GroupSource:
        return AgentSource(*arguments, staleness=self.recipe.train.max_staleness)

    def _room(self) -> int:
        room, most = super()._room(), self.recipe.agent.max_context
        if most and most <= self.recipe.rollout.max_new_tokens:
            raise InputError(
                f"agent.max_context={most} has no room for a prompt beside rollout.max_new_tokens="
                f"{self.recipe.rollout.max_new_tokens}. Raise it."
            )
        return min(room, most - 1) if most else room

    def most_after_a_prompt(self) -> int:
        """Estimate it for one agent whose tools give their longest, at four characters a token."""
        agent = self.recipe.agent
        told = (agent.max_turns - 1) * agent.max_observation // 4
        most = agent.most_tokens(super().most_after_a_prompt()) + told
        return int(min(filter(None, (most, agent.max_context, self.policy.max_length))))

    def sequences_held(self) -> int:
        algorithm = self.recipe.algorithm
        episodes = min(self.recipe.agent.concurrency, algorithm.prompts * algorithm.group_size)
        return min(super().sequences_held(), episodes) + int(episodes)

    def shown(self, prepared: Batch) -> list[dict[str, Any]]:
        is_agents = "turns" in prepared  # fine-tuning may have an agent for evaluation alone
        return episodes.of_batch(prepared, self.policy.tokenizer) if is_agents else []

    def shown_attempts(self, attempts: list[Attempt], problems: list[int]) -> list[dict[str, Any]]:
        return episodes.of_attempts(attempts, problems, self.policy.tokenizer)

    def own_code(self) -> list[Any]:
        own = [self.stage.agent, *self.stage.toolbox.own_code()] if self.stage else []
        return [*super().own_code(), *own]

    def data_fingerprints(self) -> dict[str, str]:
        return super().data_fingerprints() | self.stage.toolbox.fingerprints()

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self.stage is not None:
                self.stage.close()
