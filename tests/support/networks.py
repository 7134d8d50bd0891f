import copy

import torch
from torch import nn

import etude


class Plain(nn.Module):
    """A network as a user would write it: torch.distributions, and the global generator."""

    def __init__(self, observation_space, action_space, config=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(observation_space.shape[0], 16), nn.Tanh())
        self.logits, self.value = nn.Linear(16, int(action_space.n)), nn.Linear(16, 1)

    def distribution(self, obs):
        return torch.distributions.Categorical(logits=self.logits(self.body(obs)))

    def act(self, obs, state, rng):
        choice = self.distribution(obs)
        action = choice.mode if rng is None else choice.sample()
        return {"action": action, "logprob": choice.log_prob(action)}, state

    def evaluate(self, obs, action):
        choice, value = self.distribution(obs), self.value(self.body(obs))[:, 0]
        return {"logprob": choice.log_prob(action), "entropy": choice.entropy(), "value": value}


class WrongRatio(Plain):
    def act(self, obs, state, rng):
        outputs, state = super().act(obs, state, rng)
        return outputs | {"logprob": outputs["logprob"] * 2}, state


class DeadCritic(Plain):
    def evaluate(self, obs, action):
        outputs = super().evaluate(obs, action)
        return outputs | {"value": outputs["value"].detach()}


class RootOfZero(Plain):
    def evaluate(self, obs, action):
        outputs = super().evaluate(obs, action)
        return outputs | {"value": (outputs["value"] * 0).sqrt()}


class ColumnValue(Plain):
    def evaluate(self, obs, action):
        outputs = super().evaluate(obs, action)
        return outputs | {"value": outputs["value"][:, None]}


class Follower(etude.PPO):
    """The policy is the average of a copy that is trained. A critic learns half as often."""

    def models(self, policy):
        return {
            "policy": etude.Model(policy, "averaged", follows="online", rate=0.5),
            "online": etude.Model(copy.deepcopy(policy)),
            "critic": etude.Model(nn.Linear(4, 1)),
        }

    def updates(self):
        def act(models, rows):
            return models["online"].evaluate(rows["obs"], rows["action"])

        def judge(models, rows):
            return {"error": models["critic"](rows["obs"])[:, 0] - rows["return"]}

        return {
            "policy": etude.Update(self.loss, act, ["online"]),
            "critic": etude.Update(lambda out, _: out["error"] ** 2, judge, ["critic"], period=2),
        }
