import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import etude
from etude.backends.config import BackendConfig
from etude.backends.single import SingleBackend
from etude.cli.main import main
from etude.core.devices import Runtime
from etude.core.store import weights
from etude.envs.base import EpisodeSeeds
from etude.envs.factory import EnvConfig, EnvFactory
from etude.policies.actor_critic import ActorCritic
from etude.policies.control import ControlPolicy, NetworkConfig
from etude.sources.rollout import RolloutSource

QUICK = {
    "env.id": "CartPole-v1",
    "env.num_envs": 4,
    "algorithm.rollout_steps": 16,
    "algorithm.minibatch_size": 32,
    "algorithm.epochs": 2,
    "train.iterations": 6,
    "eval.episodes": 0,
    "eval.video": False,
    "out": "run",
}
ENDLESS = {"train.iterations": 10**6, "train.compile": False}


def train(changes=None, **objects):
    return etude.train("ppo", QUICK | (changes or {}), **objects)


def words(settings):
    return [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items()]


def cli(*arguments):
    """Run the command in this process, and return its exit status."""
    before, sys.argv = sys.argv, ["etude", *map(str, arguments)]
    try:
        main()
    except SystemExit as done:
        return done.code
    finally:
        sys.argv = before


def spawn(*arguments, **options):
    command = [sys.executable, "-m", "etude", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, **pipes | options)


def wait_for_iteration(process, run, iteration):
    while len(metrics(run)) < iteration:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def metrics(run="run"):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def assert_same_run(first, second):
    """The weights are identical, and so is every metric but the time."""
    a, b = (load_file(Path(run, "model/model.safetensors")) for run in (first, second))
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    a, b = ([line | {"elapsed_s": 0} for line in metrics(run)] for run in (first, second))
    assert a == b


def stop_after(iteration):
    return [lambda metrics, policy: metrics["iteration"] == iteration]


def vector(env=None, count=2, seed=0, **config):
    factory = EnvFactory(EnvConfig(**{"id": "given"} | config), env)
    return factory.vector(count, EpisodeSeeds(seed, "train"))


def policy_for(observation_space, action_space, network=ActorCritic, **config):
    torch.manual_seed(0)
    spaces = observation_space, action_space
    return ControlPolicy(network(*spaces, NetworkConfig(**config)), *spaces)


def rollouts(envs, length, compiled=False, **options):
    policy = policy_for(envs.single_observation_space, envs.single_action_space, **options)
    return RolloutSource(envs, policy, Runtime(compile=compiled), length, seed=0), policy


def backend_for(algorithm, policy, compiled=False, **config):
    config = BackendConfig(**config)
    runtime = Runtime(precision=config.precision, compile=compiled)
    return SingleBackend(config, algorithm, policy, runtime, seed=0)


def gradient(backend, batch):
    """Return the loss and the gradient of one optimiser step over the whole batch."""
    backend.policy.zero_grad()
    terms = backend.steps["policy"].backward(backend.prepare(batch, 0.0))
    named = backend.policy.named_parameters()
    return terms["loss"], {name: p.grad.clone() for name, p in named if p.grad is not None}


def snapshot(module):
    return {name: tensor.clone() for name, tensor in weights(module).items()}
