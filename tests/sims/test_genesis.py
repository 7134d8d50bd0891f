import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.sims import assert_conforms, played, python_of, scenes, tinted, upstream

from etude import InputError
from etude.sims.genesis import Genesis

TASK, BOTH = "genesis/cube_pick", np.arange(2)


class Engine:
    """genesis-world 0.4.5: engine/scene.py, and the robot of entities/rigid_entity/.

    The first three joints are where the hand is, which points down. A reset drops the targets.
    """

    idx = 1

    def __init__(self, vis_options, **_):
        assert vis_options["env_separate_rigid"]

    def add_entity(self, morph):
        if "file" in morph:
            return self
        return SimpleNamespace(
            get_pos=lambda: self.cube.clone(),
            get_quat=lambda: self.each([1.0, 0, 0, 0]),
            set_pos=lambda pos, envs_idx: self.cube.__setitem__(
                envs_idx, torch.tensor(pos).float()
            ),
        )

    def get_link(self, name):
        return SimpleNamespace(
            idx_local=0,
            get_pos=lambda: self.qpos[:, [0, 2, 1]] * torch.tensor([1, 1, -1]),
            get_quat=lambda: self.each([0, 1.0, 0, 0]),
        )

    def add_sensor(self, options):
        """engine/sensors/contact_force.py gives bool [N, 1]."""
        return SimpleNamespace(read=lambda: self.qpos[:, 7:8] < 0.021)

    def add_camera(self, res, **_):
        """vis/camera.py gives colour, depth, segments and normals, unbatched for one slot."""

        def render(force_render):
            glow = np.exp(-((4 * (np.linspace(1, 0, res[1]) + self.qpos[:, 1:2].numpy())) ** 2))
            rgb = np.tile(np.uint8(255 * glow)[..., None, None], (res[0], 3))
            return tinted(rgb).squeeze(), None, None, None

        return SimpleNamespace(render=render)

    def each(self, row):
        return torch.tensor([row] * self.count)

    def build(self, n_envs):
        self.count = n_envs
        self.cube = self.each([0.65, 0, 0.02])

    def set_qpos(self, qpos):
        self.qpos = torch.tensor(qpos).float()

    def control_dofs_position(self, position):
        self.target = torch.tensor(position).float()

    def step(self):
        self.qpos += (self.target - self.qpos).clamp(-0.1, 0.1)

    def get_state(self):
        return self.qpos.clone(), self.cube.clone()

    def reset(self, state=None, envs_idx=slice(None)):
        self.first = state or self.first
        self.qpos[envs_idx], self.cube[envs_idx] = (part[envs_idx] for part in self.first)
        self.target[envs_idx] = torch.nan

    def get_dofs_position(self):
        return self.qpos.clone()

    def get_dofs_limit(self):
        return torch.tensor([-3.0] * 7 + [0, 0]), torch.tensor([3.0] * 7 + [0.04, 0.04])

    set_dofs_kp = set_dofs_kv = set_dofs_force_range = destroy = lambda *_: None


@pytest.fixture
def stand_in(monkeypatch):
    """`init` falls back to the CPU, as in genesis/__init__.py."""
    kinds = "SimOptions RigidOptions VisOptions Plane MJCF Box Contact"
    plain = SimpleNamespace(**dict.fromkeys(kinds.split(), dict))
    gs = SimpleNamespace(_initialized=False, cpu=0, gpu=1, Scene=Engine)
    gs.init = lambda **_: vars(gs).update(_initialized=True, backend=gs.cpu)
    gs.options = gs.morphs = gs.sensors = plain
    monkeypatch.setitem(sys.modules, "genesis", gs)
    monkeypatch.setattr("etude.envs.simulators.is_here", lambda _: True)
    monkeypatch.setattr("etude.sims.genesis.use_opengl", lambda: "egl")
    monkeypatch.setattr(Genesis, "alone", False)


def test_the_stand_in_conforms(stand_in):
    assert_conforms(TASK, cameras=["front"], size=32)


@pytest.mark.parametrize(
    ("options", "rewards"),
    [
        ({}, [0, 100, 0, -100, 100, 0, 0]),
        (
            {"reward": "dense", "ignore_terminations": True},
            np.add(0.7408, [0, 100, 100] * 2 + [100]),
        ),
    ],
)
def test_success_takes_a_grasp_of_three_steps_in_a_row(stand_in, options, rewards):
    with scenes(TASK, **options) as opened:
        x, y, _ = played(opened, 5, [])["state"][0, 9:12]
        # The fingertips are 0.18 - 0.11 - 0.02 above the cube, and exp(-6 * 0.05) = 0.7408.
        wide, shut = ([x, -0.18, y, 0, 0, 0, 0, gap, gap] for gap in (0.04, 0.0))
        found = played(opened, 5, [wide] * 9 + [shut, shut, wide, shut, shut, shut])
    np.testing.assert_allclose(found["reward"][8:], rewards, atol=1e-4)
    assert found["success"].tolist() == [0] * 14 + [1]
    assert found["terminated"].tolist() == [False] * 14 + [not options]


def test_a_single_slot_gives_a_whole_image(stand_in):
    with scenes(TASK, cameras=["front"]) as opened:
        frames = played(opened, 5, [])["front"]
    left, right = frames[0].max(0)[[0, -1]]
    assert frames.shape == (1, 256, 256, 3) and left[0] > left[1] > left[2] and left[0] > right[0]


def test_cubes_fill_their_range(stand_in):
    rows = np.arange(200)
    with scenes(TASK, 200) as opened:
        cubes = opened.start(rows, rows, rows * 0)["obs"]["state"][:, 9:12]
    bounds = [[0.45, -0.25, 0.02], [0.65, 0.25, 0.02]]
    np.testing.assert_allclose([cubes.min(0), cubes.max(0)], bounds, atol=0.01)


def test_a_missing_gpu_is_refused(stand_in):
    with pytest.raises(InputError, match="finds no GPU"):
        scenes(TASK, backend="gpu")


@pytest.mark.sims
def test_it_conforms():
    assert_conforms(TASK, python_of("genesis"), cameras=["front"], size=64)


@pytest.mark.sims
def test_the_expert_succeeds_and_plays_as_in_the_engine_alone():
    python, row, actions = python_of("genesis"), BOTH[:1], []
    with scenes(TASK, 1, python, cameras=["front"], size=64) as opened:
        report = opened.start(row, row + 5, row)
        while not report.get("terminated", [False])[0] and len(actions) < 200:
            actions.append(opened.advise(row)[0])
            report = opened.run(row, actions[-1][None, None])
        ours = played(opened, 5, actions)
    assert ours["success"][-1] == ours["terminated"][-1] == 1
    theirs = upstream(python, "genesis_episode.py", cube=ours["state"][0, 9:11], actions=actions)
    np.testing.assert_array_equal(ours["success"], theirs["success"])
    for key in ("state", "reward"):
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-3, err_msg=key)
    assert np.abs(ours["front"].astype(int) - theirs["front"]).mean() < 0.1
