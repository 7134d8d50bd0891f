import sys

import numpy as np
import pytest
from support.sims import assert_conforms, played, python_of, scenes, upstream

from etude import InputError
from etude.sims.metaworld import MetaWorld, _goals
from etude.sims.metaworld_tasks import SUITES


def test_it_conforms():
    assert_conforms("metaworld/reach-v3", cameras=["corner2"])


def test_the_suites_are_the_packages():
    from metaworld.env_dict import MT10_V3, MT50_V3

    assert SUITES["MT10"] == list(MT10_V3) and set(SUITES["MT50"]) == set(MT50_V3)


@pytest.mark.extras
def test_every_task_has_50_official_states():
    for task in SUITES["MT50"]:
        assert len(np.unique(_goals(task), axis=0)) == 50


def test_a_grasp_is_felt_as_the_package_feels_it():
    scene, felt = MetaWorld("pick-place-v3", 1).open("pick-place-v3"), []
    scene.reset(0)
    for _ in range(80):
        scene.step(scene.advice())
        env, puck = scene.env, scene.env._get_id_main_object()
        felt.append(env.touching_object(puck))
        assert felt[-1] == type(env).__base__.touching_object(env, puck)
    assert set(felt) == {False, True}


def test_an_unknown_task_lists_the_near_ones():
    with pytest.raises(InputError, match="'door-open-v3', 'door-lock-v3'"):
        scenes("metaworld/door-opn-v3")


def test_another_interpreter_changes_nothing():
    actions, runs = np.random.default_rng(0).uniform(-1, 1, (3, 4)), []
    for python in (None, sys.executable):
        with scenes("metaworld/push-v3", python=python, cameras=["corner"], size=32) as opened:
            runs.append(played(opened, 5, actions))
    np.testing.assert_equal(*runs)


@pytest.mark.sims
def test_the_official_states_are_those_of_the_package_as_published():
    python, actions = python_of("metaworld"), np.random.default_rng(0).uniform(-1, 1, (20, 4))
    with scenes("metaworld/MT10", python=python, reward="dense") as opened:
        for number, task in enumerate(opened.tasks):
            theirs = upstream(python, "metaworld_episode.py", task=task, state=49, actions=actions)
            ours = played(opened, ~49, actions, number)
            for key, values in theirs.items():
                np.testing.assert_allclose(ours[key], values, atol=1e-5, err_msg=f"{task} {key}")
