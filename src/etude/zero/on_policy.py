"""`BaseTrain`: Etude's loop with a script's `update_weights` as its algorithm."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.optim import Optimizer

from etude.core.batch import Batch
from etude.core.compiler import find_compiler
from etude.core.console import warn
from etude.core.errors import InputError
from etude.core.interfaces import Context, EagerAlgorithm, Model, Outputs, RolloutConfig
from etude.policies.control import ControlPolicy
from etude.policies.normalize import RunningMoments
from etude.zero.agents import OWN, ActorCriticAgent, AgentPolicy, is_built_in, require_methods
from etude.zero.buffer import Buffer, extend, get_actor_critic_buffer
from etude.zero.config import AlgoConfig, TrainConfig
from etude.zero.descent import Schedule, compiling
from etude.zero.envs import get_env, get_obs_act
from etude.zero.ppo import gae_compute, ppo_func
from etude.zero.spellings import also_named
from etude.zero.trainer import Trainer, evaluating

COMPILE_FROM_STEPS = 50_000
"""zeroRL always compiles. Below this, a run ends before the compiler would."""


class Normalizer(RunningMoments):
    @property
    def var(self) -> Tensor:
        return self.variance

    def normalize(self, x: Tensor) -> Tensor:
        return self.forward(x)


class _AsFloats(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.float()


class BaseTrain(Trainer):
    """Fills `buffer` with each rollout, and calls `update_weights` on it.

    Args:
        update_weights: Called by keyword with `agent`, `buffer`, `scheduler`, `optimizer`,
            `last_output` and `algo_config`. It returns a dict of numbers to log, or nothing.
        optimizer: Adam, unless another is given.
        schedule_func: The learning rate's factor after so many steps of the scheduler. Unless it
            is given, it falls from 1 to 0 over `config.num_update`.
    """

    def __init__(
        self,
        agent: nn.Module,
        env: Any,
        buffer: Buffer,
        update_weights: Callable[..., Mapping[str, Any] | None],
        config: TrainConfig,
        algo_config: AlgoConfig | None = None,
        optimizer: Optimizer | None = None,
        schedule_func: Callable[[int], float] | None = None,
        render_mode: str | None = None,
        require_buffer_size: int = 1,
    ) -> None:
        require_methods(agent, "get_action")
        if getattr(env, "auto_reset", False) is True and not isinstance(env, VectorEnv):
            raise InputError(
                "An environment with auto_reset hides the state in which an episode ended. Leave "
                "resetting to the trainer, or subclass gymnasium.vector.VectorEnv."
            )
        if hasattr(self, "rollout_phase"):
            raise InputError(
                "Etude collects rollouts itself, and would never call rollout_phase(). Move its "
                "code to get_action(), a wrapper of the environment or update_weights."
            )
        super().__init__(env, config, algo_config, render_mode)
        self.agent, self.buffer, self.update_weights = (
            agent.to(config.device),
            buffer,
            update_weights,
        )
        self.require_buffer_size = require_buffer_size
        self.normalizer = Normalizer(get_obs_act(self.env)[0]).to(config.device)
        lr = self._lr()
        self.optimizer = optimizer or torch.optim.Adam(agent.parameters(), lr, eps=1e-5)
        self.scheduler: Any = Schedule(self.optimizer, schedule_func or self._linear_decay, lr)

    def _lr(self) -> float:
        if not (lr := getattr(self.algo_config, "lr", AlgoConfig.lr)) >= 0:
            raise InputError(f"lr={lr!r} is not valid. It should be 0 or more.")
        return lr

    def _linear_decay(self, step: int) -> float:
        return max(0.0, 1 - step / self.config.num_update)

    def _network(self) -> AgentPolicy:
        return AgentPolicy(self.agent, self.env.single_action_space.shape)

    def _with_own_encoder(self, policy: Any) -> ControlPolicy:
        """An agent gets images unscaled, and the statistics outlast a run."""
        policy.encoder.parts[0] = self.normalizer if self.config.normalize else _AsFloats()
        return policy

    def _policy(self) -> ControlPolicy:
        both = self.env.single_observation_space, self.env.single_action_space
        return self._with_own_encoder(ControlPolicy(self._network(), *both)).to(self.config.device)

    def _run(self, settings: dict[str, Any]) -> None:
        config, trainer = self.config, self
        if config.rollout_steps < self.require_buffer_size:
            raise InputError(
                f"rollout_steps={config.rollout_steps} is less than require_buffer_size="
                f"{self.require_buffer_size}. Raise the first, or lower the second."
            )

        class UpdateWeights(EagerAlgorithm):
            Config = RolloutConfig

            def models(self, policy: Any) -> dict[str, Model]:
                return {"policy": Model(trainer._with_own_encoder(policy))}

            def update(self, batch: Batch, ctx: Context) -> Mapping[str, Any]:
                return trainer._update(batch, ctx.models["policy"])

        compiles = (
            config.num_update * config.rollout_steps * self.num_envs >= COMPILE_FROM_STEPS
            and is_built_in(self.agent)
            and not config.debug
            and torch.device(config.device).type == "cpu"
        )
        settings |= {
            "algorithm.rollout_steps": int(config.rollout_steps),
            "train.iterations": int(config.num_update),
            "train.compile": compiles,
        }
        if isinstance(self.scheduler, Schedule):
            self.scheduler.restart()
        self.buffer.clear()
        parts = {"policy": self._network(), "algorithm": UpdateWeights}
        with compiling() if compiles and find_compiler() else contextlib.nullcontext():
            self._launch("ppo", settings, callbacks=[lambda *_: {"lr": self._used_lr}], **parts)

    def _update(self, batch: Batch, policy: ControlPolicy) -> Mapping[str, Any]:
        with torch.no_grad():
            last_output = self._fill_buffer(batch, policy)
        if isinstance(self.scheduler, Schedule):
            self.scheduler.follow(self._lr())
        self._used_lr = float(self.optimizer.param_groups[0]["lr"])
        before = [p.detach().clone() for p in self.agent.parameters()] if self.config.debug else []
        metrics = self.update_weights(
            agent=self.agent,
            buffer=self.buffer,
            scheduler=self.scheduler,
            optimizer=self.optimizer,
            last_output=last_output,
            algo_config=self.algo_config,
        )
        self.buffer.clear()
        if before and all(map(torch.equal, before, self.agent.parameters())):
            warn("update_weights changed no weight. Does it call optimizer.step()?")
        if not isinstance(metrics, Mapping | None):
            raise InputError("update_weights must return a dict of numbers, such as {'loss': ...}.")
        return metrics or {}

    def _fill_buffer(self, batch: Batch, policy: ControlPolicy) -> Outputs | None:
        """Turn a batch's rows into [steps, environments, ...], and return `last_output`."""
        buffer, count, network = self.buffer, self.num_envs, policy.network
        steps = len(batch["reward"]) // count
        last, terminated, truncated = batch["last"], batch["terminated"], batch["truncated"]
        state, final = policy.encoder(batch["obs"]), policy.encoder(batch["final"]["obs"])
        rows = {name.removeprefix(OWN): x for name, x in batch.items() if name.startswith(OWN)} | {
            "state": state,
            "action": batch["action"],
            "log_prob": batch["logprob"],
            "reward": batch["reward"],
            "done": (terminated | truncated).float(),
            "terminated": terminated.float(),
            "truncated": truncated.float(),
        }
        if "next_state" in buffer.data:
            rows["next_state"] = state.roll(-1, 0).index_put_((last,), final)
        last_output = None
        if "value" in buffer.data:
            if "value" not in rows:
                raise InputError("The buffer has a 'value', and get_action() returns none. Add it.")
            with evaluating(self.agent):  # these rows are few, and were not acted on
                after = network.outputs(final)
            ends = last.view(count, steps).sum(1).cumsum(0) - 1
            last_output = {name: x[ends] for name, x in after.items() if len(x) == len(final)}
            values = torch.zeros_like(batch["reward"]).masked_scatter_(last, after["value"].float())
            rows["final_value"] = torch.where(truncated & ~terminated, values, 0.0)
            if "final_value" not in buffer.data and type(buffer).insert is Buffer.insert:
                buffer.data["final_value"] = values.new_zeros(buffer.data["value"].shape[:2])
        columns = {name: x.unflatten(0, (count, steps)).transpose(0, 1) for name, x in rows.items()}
        extend(buffer, columns, steps)
        return last_output


def _ppo_update(
    agent: nn.Module,
    buffer: Buffer,
    scheduler: Any,
    optimizer: Optimizer,
    last_output: Outputs,
    algo_config: AlgoConfig,
) -> Outputs:
    data = buffer.get_all()
    gae_compute(
        data["reward"], data["value"], last_output["value"], data["done"], buffer, algo_config
    )
    return ppo_func(agent, optimizer, buffer, algo_config, scheduler)


@also_named(env_spec="env", base_agent="agent")
def easy_train_ppo(
    env: Any,
    config: TrainConfig,
    algo_config: AlgoConfig | None = None,
    hidden_layer: int = 64,
    render_mode: str | None = None,
    agent: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    schedule_func: Callable[[int], float] | None = None,
) -> BaseTrain:
    """Return a trainer with PPO's buffer and update, and an `ActorCriticAgent` unless given one."""
    vector = get_env(env, config.num_envs, render_mode)
    obs_shape, action_shape, inputs, outputs, discrete = get_obs_act(vector)
    if agent is None:
        action = vector.single_action_space
        continuous = isinstance(action, spaces.Box) and len(action_shape) == 1
        if len(obs_shape) != 1 or not (discrete or continuous):
            raise InputError(
                "ActorCriticAgent takes a vector, and gives a Discrete action or a vector of Box "
                f"actions. The spaces are {vector.single_observation_space} and {action}: pass "
                "agent=, or use etude.train."
            )
        agent = ActorCriticAgent(inputs, outputs, discrete, hidden_layer)
    buffer = get_actor_critic_buffer(obs_shape, action_shape, config)
    return BaseTrain(
        agent, vector, buffer, _ppo_update, config, algo_config, optimizer, schedule_func
    )
