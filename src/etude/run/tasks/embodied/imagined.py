"""Turns `env.id=world` into slots."""

import zlib
from dataclasses import replace
from typing import Any

from etude.core import devices, store
from etude.core.embodiment import Embodiment, renamed, require_match
from etude.core.errors import InputError
from etude.data.recordings import Recordings, RecordingsConfig
from etude.envs.embodied.factory import IMAGINED, SceneConfig, SceneFactory
from etude.envs.embodied.scenes import Scenes, World
from etude.policies import checkpoints
from etude.policies.embodied import building
from etude.policies.embodied.network import Origin
from etude.policies.worlds import opensora
from etude.policies.worlds.model import WorldModel
from etude.run.stored import open_stored
from etude.sources.embodied.imagined import Imagined, Starts


def _published(name: str, embodiment: Embodiment, device: str) -> Any:
    """Only OpenSora's checkpoints take actions as they come."""
    if not (checkpoints.locate(name) / opensora.WEIGHTS).is_file():
        return None
    part, config = opensora.OpenSora, opensora.OpenSoraConfig(model=name, value_head=False)
    scale = part.published(config, embodiment)
    model = building.build(part, config, embodiment, scale, Origin(), kind=WorldModel)
    return model.to(devices.choose_device(device)).eval()


class ImaginedFactory(SceneFactory):
    """The model is opened once, and all slots of this process share it."""

    def __init__(self, config: SceneConfig) -> None:
        from etude.run.reopen import policy_of  # it builds a task, which may build this

        self.config, self.id, keys = config, IMAGINED, config.world
        self._gym = self._own = None
        config.require_no_simulator_keys()
        if not (keys.model and keys.data):
            raise InputError(
                "env.id=world needs env.world.model, a run of the recipe world-model, and "
                "env.world.data, a LeRobot data set in whose frames its episodes start."
            )
        for name in (name for name in ("workers", "kwargs") if getattr(config, name)):
            raise InputError(f"env.id=world takes no env.{name}. Remove it; see env.world.")
        stored, shaping = open_stored(keys.model), ("cameras", "image_size")
        data = stored.card["recipe"].get("data", {}) if stored else {}
        seen = {key: data[key] for key in shaping if key in data}
        recordings = Recordings(RecordingsConfig(path=keys.data, held_out=keys.held_out, **seen))
        if stored:
            model: Any = policy_of(stored, keys.device)
        else:
            model = _published(keys.model, recordings.embodiment, keys.device)
        if not isinstance(model, WorldModel):
            raise InputError(
                f"env.world.model={keys.model} is no world model. Give a run of world-model."
            )
        self.model, body = model.requires_grad_(False), model.embodiment
        recorded = f"the data set {keys.data}", recordings.embodiment
        require_match(recorded, (f"the world model {keys.model}", body), "data")
        self.starts = Starts(recordings, model.config.context, keys.keyframes)
        body = replace(body, cameras=renamed(body.cameras, config.cameras, "env.cameras"))
        self.world = World(IMAGINED, body, Imagined.tasks, False, None, model.network.judges)
        self.fingerprints = {
            "the world model": str(zlib.crc32(str(store.frozen_checksums(model)).encode())),
            "the world's data": recordings.dataset.fingerprint(),
        }

    def simulator(self, count: int, *, render: bool = False) -> Scenes:
        scenes = Imagined(count, self.model, self.starts, self.config.world.batch_size)
        scenes.limit = self.config.max_episode_steps or scenes.limit
        return scenes
