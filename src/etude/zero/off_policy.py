"""One call each for SAC, DQN and DDPG, which are Etude's own with its replay buffer."""

from collections.abc import Callable
from typing import Any

from torch import nn

from etude.algorithms.ddpg import DDPG
from etude.algorithms.dqn import DQN
from etude.algorithms.off_policy import OffPolicy
from etude.algorithms.sac import SAC
from etude.core import registry
from etude.core.errors import InputError
from etude.core.interfaces import Model
from etude.policies.control import ControlPolicy
from etude.zero.config import AlgoConfig, TrainConfig, require_sound
from etude.zero.spellings import also_named
from etude.zero.trainer import Trainer

_NOT_PASSED = {"name", "epochs", "rollout_steps"}


class ReplayTrain(Trainer):
    """
    Attributes:
        policy: The agent with its statistics. `policy.predict(obs)` takes raw observations.
    """

    samples_in_tests = False

    def __init__(
        self,
        algorithm: type[OffPolicy],
        env: Any,
        config: TrainConfig,
        algo_config: AlgoConfig | None,
        hidden_layer: int,
        render_mode: str | None,
        agent: nn.Module | None,
    ) -> None:
        super().__init__(env, config, algo_config, render_mode)
        self._algorithm, self._hidden = algorithm, [hidden_layer] * 2
        both = self.env.single_observation_space, self.env.single_action_space
        algorithm.Config().require_actions(both[1])
        if agent is None:
            network = registry.find("model", algorithm.policy_keys["name"], "policy.name")
            agent = network(*both, network.Config(hidden=self._hidden))
        elif not all(hasattr(agent, name) for name in ("act", "evaluate")):
            raise InputError(
                f"{algorithm.__name__} takes an agent with act() and evaluate(), as etude.train "
                "does. Leave agent= out, or write the update yourself with BaseTrain."
            )
        self.agent, self._normalizes = agent, bool(config.normalize)
        self.policy = ControlPolicy(agent, *both, normalize=config.normalize).to(config.device)

    def _policy(self) -> ControlPolicy:
        return self.policy

    def _keys(self) -> dict[str, Any]:
        """Return the algorithm's keys. A script's `AlgoConfig` may set any of them by name."""
        require_sound(self.algo_config)
        config, known = self.config, self._algorithm.Config.model_fields
        steps = config.num_update * config.rollout_steps * self.num_envs
        length, usual = int(config.rollout_steps), known["cycle_steps"].default
        cycles = (n for n in range(usual, length) if length % n == 0)
        cycle = getattr(self.algo_config, "cycle_steps", None) or next(cycles, length)
        updates = max(1, round(known["updates_per_step"].default * cycle * self.num_envs))
        keys = {
            "minibatch_size": self.algo_config.batch_size,
            "critic_hidden": self._hidden,
            "cycle_steps": cycle,
            "updates_per_step": updates / (cycle * self.num_envs),
            "target_period": 1,  # as tau is the share of one update
            "buffer_size": min(known["buffer_size"].default, 2 * steps),
        } | self.algo_config.to_dict()
        keys = {name: x for name, x in keys.items() if name in known.keys() - _NOT_PASSED}
        return keys | {"rollout_steps": length}

    def _run(self, settings: dict[str, Any]) -> None:
        base, encoder = self._algorithm, self.policy.encoder

        def models(algorithm: OffPolicy, policy: ControlPolicy) -> dict[str, Model]:
            policy.encoder = encoder  # its statistics outlast a run, as the agent's weights do
            return base.models(algorithm, policy)

        settings |= {f"algorithm.{name}": value for name, value in self._keys().items()}
        settings |= {"policy.normalize_obs": self._normalizes}
        settings |= {"train.iterations": int(self.config.num_update)}
        settings |= {"train.compile": False} if self.config.debug else {}
        algorithm = type(base.__name__, (base,), {"models": models})
        self._launch(base.Config().name, settings, policy=self.agent, algorithm=algorithm)


def _easy(algorithm: type[OffPolicy]) -> Callable[..., ReplayTrain]:
    @also_named(env_spec="env", base_agent="agent")
    def easy_train(
        env: Any,
        config: TrainConfig,
        algo_config: AlgoConfig | None = None,
        hidden_layer: int = 256,
        render_mode: str | None = None,
        agent: nn.Module | None = None,
    ) -> ReplayTrain:
        """Return a trainer, with the algorithm's built-in network unless given an agent."""
        return ReplayTrain(algorithm, env, config, algo_config, hidden_layer, render_mode, agent)

    return easy_train


easy_train_sac, easy_train_dqn, easy_train_ddpg = _easy(SAC), _easy(DQN), _easy(DDPG)
