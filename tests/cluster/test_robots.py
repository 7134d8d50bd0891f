import psutil
import pytest
from support.cluster import workers
from support.robots import QUICK
from support.runs import metrics

import etude

pytestmark = [pytest.mark.ray, pytest.mark.long]


def test_a_node_group_holds_the_robot_and_a_new_worker_takes_it_up():
    def story(line, policy):
        if line["iteration"] == 2:
            (station,) = workers()["env 0"].children()
            assert "etude.robots.host" in station.cmdline()
            assert station.environ()["BENCH"] == "left"
            workers()["env 0"].kill()
            gone.append(station)

    gone = []
    group = {"label": "arms", "node_ranks": 0}
    group["hardware"] = {"type": "SO101", "configs": [{"node_rank": 0}]}
    group["env_configs"] = [{"node_ranks": 0, "env_vars": [{"BENCH": "left"}]}]
    placement = {"actor,rollout": 0, "env": {"node_group": "arms", "placement": 0}}
    keys = {
        "cluster": {"component_placement": placement, "node_groups": [group]},
        "env": {"id": "robot", "robot": QUICK, "max_episode_steps": 20},
        "algorithm": {"rollout_steps": 20, "cycle_steps": 20, "start_steps": 0},
        "algorithm.updates_per_step": 0.1,
        "algorithm.buffer_size": 5000,
        "train.steps": 600,
        "eval.episodes": 1,
        "out": "run",
    }
    assert etude.train("sac", keys, callbacks=[story]).summary["eval"]["episodes"] == 1
    assert metrics()[1]["steps"] < 600 <= metrics()[-1]["steps"] and "loss" in metrics()[-1]
    assert not gone[0].is_running() or gone[0].status() == psutil.STATUS_ZOMBIE
