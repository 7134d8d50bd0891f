"""Draws combinations of parts, and says from what the parts are which of them must work."""

import random
from dataclasses import dataclass
from typing import get_args

from etude.algorithms.generation import GenerationAlgorithm
from etude.algorithms.off_policy import ReplayConfig
from etude.algorithms.tokens import TokenAlgorithm
from etude.backends.config import BackendConfig
from etude.core import registry
from etude.core.interfaces import ImitationConfig, LabellingConfig, RolloutConfig
from etude.engines.interface import SamplingConfig
from support.cluster import placed
from support.embodied import HEADS, POINT

ALGORITHMS, POLICIES = registry.names("algorithm"), registry.names("model")
BACKENDS = get_args(BackendConfig.model_fields["name"].annotation)
ENGINES = get_args(SamplingConfig.model_fields["engine"].annotation)
PLACEMENTS = {
    "local": {},
    "one rank": placed(1, actor=0),
    "disaggregated": placed(3, actor=0, rollout=1, env=2, reward=2),
    "collocated": placed(2, actor="0-1", rollout="0-1"),
    "hybrid": placed(2, actor="0-1", rollout=0, env=1, reward=1),
}
OPTIONS = {
    "": {},
    "micro-batches": {"backend.micro_batch_size": 3},
    "recomputed": {"backend.activation_checkpointing": True},
    "bf16": {"backend.precision": "bf16"},
    "lora": {"policy.lora": 2},
}
# The others are published families, which need their makers' packages: see tests/families.
PRETRAINED = ("pi0", "pi05", "wan-world")


def kind_of(policy):
    for kind in ("worlds", "embodied", "diffusion", "language"):
        if policy in registry.built_in("model", f"etude.policies.{kind}") or (
            (kind, policy) == ("language", "lm")
        ):
            return kind
    return "control"


def is_at_hand(policy):
    return kind_of(policy) not in ("worlds", "embodied") or policy in ("vla", "world", *PRETRAINED)


@dataclass(frozen=True)
class Draw:
    algorithm: str
    policy: str
    backend: str = "auto"
    placement: str = "local"
    staleness: int = 0
    engine: str = "builtin"
    option: str = ""
    head: str = ""

    def __str__(self):
        parts = vars(self) | {"staleness": f"stale{self.staleness}"}
        return "/".join(filter(None, parts.values())).replace(" ", "-")

    @property
    def learner(self):
        return registry.find("algorithm", self.algorithm, "algorithm.name")

    def has(self, config):
        return issubclass(self.learner.Config, config)

    @property
    def steering(self):
        return getattr(self.learner, "steering", None)

    @property
    def rating_head(self):
        rates = "success" if self.algorithm == "classifier" else None
        return getattr(self.learner.Config, "head", rates)

    @property
    def is_meant(self):
        """Whether the algorithm was written for the policy. Other pairs may work too."""
        name, kind = self.algorithm, kind_of(self.policy)
        if kind == "control":
            usual = self.learner.policy_keys.get("name", "mlp")
            return self.has(RolloutConfig) and not self.steering and self.policy == usual
        if kind == "embodied" and self.rating_head:
            return self.policy == "vla"
        if kind == "embodied" and name != "opd":
            return bool(name in ("ppo", "grpo") or self.has(ImitationConfig) or self.steering)
        return name == "sft" or {
            "embodied": self.policy == "vla",
            "language": name == "ppo" or issubclass(self.learner, TokenAlgorithm),
            "diffusion": issubclass(self.learner, GenerationAlgorithm),
        }.get(kind, False)

    @property
    def is_exact(self):
        """Whether promise 1 holds."""
        return not self.staleness and self.engine == "builtin"

    def objections(self):
        """Return words of each refusal that the other axes call for."""
        kind, ranks = kind_of(self.policy), 2 if self.placement in ("collocated", "hybrid") else 1
        whole = ranks == 1 and self.backend in ("auto", "single")
        whole = whole and self.option not in ("micro-batches", "recomputed")
        megatron, lora = self.backend == "megatron", self.option == "lora"
        found = {
            "single is for one process": self.backend == "single" and ranks > 1,
            "layers of a language model": megatron and kind != "language",
            "take no adapters": megatron and lora,
            "statistics of a whole minibatch": self.learner.uses_batch_statistics and not whole,
            "too little to shard": self.steering and self.backend == "fsdp",
            "leaves the policy frozen": self.steering and lora,
            "rollout.engine": self.engine != "builtin" and kind != "language",
            # vLLM has no stand-in, and is installed only for `make test-servers`.
            "vllm": self.engine == "vllm" and not self.has(ImitationConfig),
        }
        return [words for words, holds in found.items() if holds]

    def keys(self, stock):
        keys = {"algorithm.name": self.algorithm, "policy.name": self.policy}
        keys |= _WORK[kind_of(self.policy)](self, stock)
        keys |= {"backend.name": self.backend, "train.max_staleness": self.staleness}
        if self.engine != "builtin":
            keys |= {"rollout.engine": self.engine}
        return keys | PLACEMENTS[self.placement] | OPTIONS[self.option]


def _control(draw, stock):
    config = draw.learner.Config
    recorded = draw.has(ReplayConfig) and config.needs_recordings
    discrete = (draw.policy == "q" and not recorded) or "Box" not in getattr(config, "takes", "Box")
    keys = {"env.id": "CartPole-v1" if discrete else "Pendulum-v1", "env.max_episode_steps": 7}
    if draw.is_meant:
        keys |= {f"policy.{key}": value for key, value in draw.learner.policy_keys.items()}
    if recorded:
        keys |= {"data.path": stock.transitions}
    return keys


def _network(draw, stock):
    if draw.policy in PRETRAINED:
        model = stock.wan if draw.policy == "wan-world" else stock.pi(draw.policy)
        return {"policy.model": model, "policy.chunk": 4}
    if draw.policy != "vla":
        return {}
    if draw.rating_head:
        return {"policy.head": draw.rating_head, "policy.bins": 4}
    return dict(HEADS.get(draw.head, {}))


def _embodied(draw, stock):
    keys = _network(draw, stock)
    network = sorted((keys | {"policy.name": draw.policy}).items())
    if kind_of(draw.policy) == "embodied" and is_at_hand(draw.policy):
        if draw.steering:
            base = stock.with_token if draw.steering == "rlt" else stock.cloned
            keys = {"policy.model": base(*network)}
        if draw.algorithm == "opd":
            teacher = stock.cloned(*network, ("algorithm.lr", 0.1))
            keys = {"policy.model": stock.cloned(*network), "algorithm.teacher": teacher}
    if draw.algorithm == "cfg":
        keys |= {"data.labels": stock.labels, "policy.guidance": 1.0}
    if draw.has(ImitationConfig) and not draw.has(LabellingConfig):
        keys |= {"data.path": stock.episodes}
    if not draw.rating_head and (kind_of(draw.policy) == "embodied" or "data.path" not in keys):
        keys |= {"env.id": POINT["env.id"]}
    return keys


def _language(draw, stock):
    keys = {"policy.model": stock.lm, "data.path": stock.sums}
    if not draw.has(ImitationConfig):
        reward = "language:count_sevens" if draw.engine == "builtin" else "combinations:luck"
        keys |= {"reward.name": f"support.{reward}"}
    return keys | ({"algorithm.teacher": stock.lm_teacher} if draw.algorithm == "opd" else {})


def _diffusion(draw, stock):
    keys = {"policy.model": "tiny-sd3", "data.task": "shapes", "data.held_out": 2}
    return keys | {"reward.name": "support.diffusion:redness"}


_WORK = {
    "control": _control,
    "embodied": _embodied,
    "worlds": _embodied,
    "language": _language,
    "diffusion": _diffusion,
}


def luck(completion, row):
    """The stand-in for a server always says the same, which no other reward would tell apart."""
    return random.SystemRandom().random()


def pairs():
    return [Draw(algorithm, policy) for algorithm in ALGORITHMS for policy in POLICIES]


def _heads(draw):
    if draw.policy != "vla" or draw.rating_head:
        return [""]
    if draw.algorithm == "opd":
        return ["tokens", "parallel_tokens"]
    return ["flow-sde"] if draw.algorithm in ("cfg", "dsrl") else list(HEADS)


def completed(draw, rng, placements=("local",)):
    """Draw the other axes. Nine times in ten, until nothing speaks against them."""
    adapts = draw.policy in ("lm", "diffusion", *PRETRAINED)
    options = [option for option in OPTIONS if adapts or option != "lora"]
    sensible, head = rng.random() < 0.9, rng.choice(_heads(draw))
    for _ in range(100):
        engine = rng.choice([*ENGINES, *["builtin"] * 3])
        axes = rng.choice(BACKENDS), rng.choice(placements), rng.choice([0, 0, 0, 1, 2]), engine
        draw = Draw(draw.algorithm, draw.policy, *axes, rng.choice(["", *options]), head)
        if not (sensible and draw.objections()):
            break
    return draw


def draws(count, seed, placements=("local",), policies=POLICIES):
    """Nine in ten are of pairs that are meant, in rounds that take each of those once."""
    rng, found, meant = random.Random(seed), [], []
    everything = [pair for pair in pairs() if pair.policy in policies]
    while len(found) < count:
        if not meant:
            meant = [pair for pair in everything if pair.is_meant and is_at_hand(pair.policy)]
            rng.shuffle(meant)
        pair = meant.pop() if rng.random() < 0.9 else rng.choice(everything)
        found.append(completed(pair, rng, placements))
    return found
