"""Shrinks any recipe to a moment's work, and makes the small models and data that it may need."""

import functools
from pathlib import Path

import h5py
import numpy as np

import etude
from etude.core.recipe import read_recipe
from etude.run.job import Job
from support import embodied, language

SIZES = {
    "env.num_envs": 4,
    "policy.hidden": [16],
    "policy.channels": [4],
    "policy.keypoints": 2,
    "policy.flow_steps": 2,
    "policy.prompt_tokens": 64,
    "steering.hidden": [16],
    "steering.token_width": 8,
    "rollout.max_new_tokens": 4,
    "rollout.flow_steps": 3,
    "rollout.text_length": 6,
    "algorithm.rollout_steps": 8,
    "algorithm.sequence_length": 4,
    "algorithm.minibatch_size": 8,
    "algorithm.epochs": 1,
    "algorithm.examples": 16,
    "algorithm.prompts": 3,
    "algorithm.group_size": 4,
    "algorithm.keep": 2,
    "algorithm.skip_equal_groups": False,
    "algorithm.cycle_steps": 4,
    "algorithm.start_steps": 16,
    "algorithm.updates_per_step": 0.25,
    "algorithm.base_updates": 4,
    "algorithm.buffer_size": 500,
    "algorithm.critic_hidden": [16],
    "eval.episodes": 2,
    "eval.flow_steps": 2,
    "eval.max_steps": 16,
    "eval.video": False,
    "log.progress": False,
}


def fitting(settings, keys):
    """Return those of the keys that a job's settings have, and have a use for."""
    policy, steering = settings.get("policy", {}), settings.get("steering", {})
    idle = {
        "policy.flow_steps": policy.get("head", "flow") != "flow",
        "policy.channels": policy.get("backbone") != "small",
        "steering.token_width": steering.get("name") == "dsrl",
    }
    split = {key: key.split(".") for key in keys if not idle.get(key)}
    return {k: keys[k] for k, (section, name) in split.items() if name in settings.get(section, ())}


def shrunk(recipe, keys, more=None):
    """Return `keys`, over those of `SIZES` and `more` that the recipe has with them."""
    settings = Job(read_recipe(recipe, keys), blank=True).settings()
    return fitting(settings, SIZES | (more or {})) | keys


class Stock:
    """Each thing is made in `folder` when it is first asked for."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def _trained(self, name, recipe, keys):
        keys |= {"train.iterations": 1, "eval.episodes": 0, "out": str(self.folder / name)}
        return str(etude.train(recipe, shrunk(recipe, keys)).out)

    @functools.cached_property
    def lm(self):
        return str(language.save_tiny_model(self.folder / "lm"))

    @functools.cached_property
    def lm_teacher(self):
        return str(language.save_tiny_model(self.folder / "lm-teacher", "qwen2"))

    @functools.cached_property
    def sums(self):
        return str(language.write_sums(self.folder / "sums.jsonl"))

    @functools.cached_property
    def transitions(self):
        """Of Pendulum's shapes."""
        rng, path = np.random.default_rng(0), self.folder / "transitions.hdf5"
        with h5py.File(path, "w") as file:
            file["observations"] = rng.uniform(-1, 1, (60, 3))
            file["actions"] = rng.uniform(-1, 1, (60, 1))
            file["rewards"], file["terminals"] = rng.normal(size=60), np.arange(60) % 10 == 9
        return str(path)

    @functools.cached_property
    def episodes(self):
        """In `Point`, of which some succeed."""
        keys = {"collect.episodes": 24, "collect.closing_frame": True, "log.progress": False}
        keys |= {"teleop.name": "support.worlds:Wanderer", "out": str(self.folder / "episodes")}
        return str(embodied.collect(keys).out)

    @functools.cached_property
    def labels(self):
        value = self._trained("value", "recap-value", {"data.path": self.episodes})
        stage = {"name": "labels", "job": "label", "data.path": self.episodes}
        (recipe := self.folder / "label.yaml").write_text(
            str({"stages": [stage | {"policy.model": value}]})
        )
        return str(etude.train(recipe, {"out": self.folder / "labelled"}).out / "stages/labels")

    @functools.cache  # noqa: B019
    def pi(self, kind, dimensions=4):
        from support.vla_models import save_tiny_pi0

        return str(save_tiny_pi0(self.folder / f"{kind}-{dimensions}", kind, dimensions))

    @functools.cached_property
    def wan(self):
        from support.worlds import save_wan

        return str(save_wan(self.folder / "wan"))

    @functools.cache  # noqa: B019
    def cloned(self, *network):
        """A policy for `Point`, from (key, value) pairs."""
        name = f"cloned-{len(list(self.folder.glob('cloned-*')))}"
        return self._trained(name, "sft", dict(network) | {"data.path": self.episodes})

    @functools.cache  # noqa: B019
    def with_token(self, *network):
        base = self.cloned(*network)
        keys = {"algorithm.name": "rl-token", "policy.model": base, "data.path": self.episodes}
        return self._trained(f"{Path(base).name}/token", "sft", keys)


def install_fake_sglang(folder, monkeypatch):
    """As tests/engines/test_servers.py does, for this Python's child processes."""
    (package := Path(folder, "sglang")).mkdir()
    (package / "__init__.py").touch()
    (package / "launch_server.py").symlink_to(Path(__file__).with_name("fake_server.py"))
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
