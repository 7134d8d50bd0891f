import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from etude.cluster.placement import Node, Place, describe, mode, place, relocate, require_one_group
from etude.core.config import Config, fields, text_keys, validate
from etude.core.errors import InputError
from etude.core.recipe import Draft, parse_arguments, read_recipe, to_yaml
from etude.run.cluster_config import ClusterConfig

KEY = "cluster.component_placement"
EXAMPLE = """
cluster:
  num_nodes: 3
  component_placement:
    actor,rollout: {node_group: train, placement: all}
    env: {node_group: arm, placement: 0}
    reward: {node_group: node, placement: "0-1:0-7"}
  node_groups:
    - label: train
      node_ranks: 0-1
      env_configs:
        - node_ranks: 0-1
          python_interpreter_path: venv/bin/python
          env_vars:
            - GLOO_SOCKET_IFNAME: eth0
    - label: arm
      node_ranks: 2
      hardware:
        type: Franka
        configs:
          - {node_rank: 2, robot_ip: 192.0.2.5, camera_serials: ["123"]}
"""


class Recipe(Config):
    cluster: ClusterConfig = ClusterConfig()


def cluster(placement=None, **keys):
    return validate(Recipe, {"cluster": {"component_placement": placement, **keys}}).cluster


def read(text, *words):
    Path("a.yaml").write_text(text or "{}")
    draft = read_recipe("a.yaml", parse_arguments(words))
    return validate(Recipe, draft.resolve(text_keys(Recipe)), draft.origins).cluster


def gpus(*counts):
    return [Node(rank, 4, "nvidia" if n else "cpu", n) for rank, n in enumerate(counts)]


def group(label="a", node_ranks=0, **keys):
    return {"label": label, "node_ranks": node_ranks, **keys}


def arms(*nodes, kind="Franka"):
    return {"type": kind, "configs": [{"node_rank": node} for node in nodes]}


def variables(env_vars, node_ranks="all", **keys):
    return [{"node_ranks": node_ranks, "env_vars": env_vars, **keys}]


def held(places):
    return [(p.node, *p.slots) for p in places]


@pytest.mark.parametrize(
    ("spec", "slots"),
    [
        ("0-3", [[0], [1], [2], [3]]),
        ("all", [[n] for n in range(12)]),
        ("0-1:0-3", [[0], [0], [1], [1]]),
        ("0-7:0-1", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("0,2,5", [[0], [2], [5]]),
        ("0-1:0-3,3-5,7-10:7-14", [[n] for n in (0, 0, 1, 1, 3, 4, 5, 7, 7, 8, 8, 9, 9, 10, 10)]),
        ("ALL:0-1", [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]),
        (" 0 - 1 : 0 , 4,", [[0, 1], [4]]),
        ("010", [[10]]),
        (3, [[3]]),
    ],
)
def test_the_grammar(spec, slots):
    places = place(cluster({"actor": spec}), gpus(12))["actor"]
    assert places == [Place(0, "device", tuple(each)) for each in slots]


@seed(0)
@given(
    st.lists(st.tuples(st.integers(0, 2), *[st.integers(1, 3)] * 2, st.booleans()), min_size=1),
    st.booleans(),
)
def test_any_spec_gives_the_blocks_that_it_was_written_from(segments, brief):
    parts, wanted, first = [], [], 0
    for gap, blocks, ratio, wide in segments:
        first, process = first + gap, len(wanted)
        start, width = first, ratio if wide else 1
        for _ in range(blocks):
            wanted += [tuple(range(first, first + width))] * (1 if wide else ratio)
            first += width
        processes = "" if brief and ratio == 1 else f":{process}-{len(wanted) - 1}"
        parts.append(f"{start}-{first - 1}{processes}")
    config = cluster({"actor": ",".join(parts)})
    assert [p.slots for p in place(config, gpus(first))["actor"]] == wanted
    with pytest.raises(InputError, match=f"needs resource {first - 1}|lacks node"):
        place(config, gpus(first - 1) if first > 1 else [])


@seed(0)
@given(st.text("0123-:, al", max_size=12))
def test_any_text_is_placed_or_refused_by_its_key(spec):
    try:
        assert place(cluster({"actor": spec}), gpus(4))["actor"]
    except InputError as error:
        assert str(error).startswith(f"{KEY}.actor=")


def test_the_example_block():
    config = read(EXAMPLE)
    places = place(config, gpus(2, 2, 1))
    assert places["actor"] == places["rollout"]
    assert places["actor"] == [Place(n, "device", (d,), ("train",)) for n in (0, 1) for d in (0, 1)]
    assert places["env"] == [Place(2, "hardware", (0,), ("arm",))]
    assert places["reward"] == [Place(n, "node", (), ("node",)) for n in (0, 0, 0, 0, 1, 1, 1, 1)]
    assert config.setup(1) == ("venv/bin/python", {"GLOO_SOCKET_IFNAME": "eth0"})
    assert config.setup(2) == (None, {})
    assert config.hardware(2)[0][1]["camera_serials"] == ["123"]
    assert describe(places).splitlines()[1:] == [
        "rollout: 4 processes on devices 0-1 of nodes 0-1",
        "env: 1 process on hardware unit 0 of node 2",
        "reward: 8 processes on nodes 0-1",
    ]


@pytest.mark.parametrize("text", ["", EXAMPLE, f"{KEY}: auto", f"{KEY}: {{actor: 2:0, env: 010}}"])
def test_a_section_survives_json_and_yaml(text):
    config = read(text)
    dumped = config.model_dump(mode="json")
    assert ClusterConfig.model_validate(json.loads(json.dumps(dumped))) == config
    assert read(to_yaml({"cluster": dumped})) == config
    assert config.enabled == bool(text)


def test_every_key_has_a_line_of_help_and_is_free():
    for _, field, free in fields(ClusterConfig):
        assert free and len(field.description.splitlines()) == 1


def test_placing_needs_neither_torch_nor_ray():
    code = "import sys, etude.cluster.placement; assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_defaults():
    nodes = [Node(0, 2), Node(1, 8)]
    both = [Place(0, "cpu", (0,)), Place(0, "cpu", (1,))]
    assert place(cluster(), nodes) == {"actor": both, "rollout": both}
    assert place(cluster({"env": 1}), nodes) == {
        "actor": both[:1],
        "rollout": both[:1],
        "env": both[1:],
    }
    assert held(place(cluster(num_nodes=2, cpu_slots=1), nodes)["actor"]) == [(0, 0), (1, 0)]
    with pytest.raises(ValueError, match="auto must be resolved"):
        place(cluster("auto"), nodes)


@pytest.mark.parametrize("labels", ["4090, a", [4090, "a"]])
def test_groups_are_numbered_in_the_order_given(labels):
    config = cluster(
        {"actor": {"node_group": labels, "placement": "1-3"}},
        num_nodes=3,
        node_groups=[group("a", [0, 1]), group(4090, 2)],
    )
    assert held(place(config, gpus(0, 2, 2))["actor"]) == [(2, 1), (1, 0), (1, 1)]


def test_a_group_counts_hardware_then_accelerators_then_cpu_slots():
    labels = {"actor": "cluster", "rollout": "cpus", "env": "arms", "reward": "hands"}
    groups = [
        group("cpus", ignore_hardware=True),
        group("arms", "all", hardware=arms(1, 0, 1)),
        group("hands", 1, hardware=arms(1, kind="Hand")),
    ]
    placement = {name: {"node_group": label, "placement": "all"} for name, label in labels.items()}
    places = place(cluster(placement, num_nodes=2, node_groups=groups), gpus(1, 0))
    assert [p[0].kind for p in places.values()] == ["device", "cpu", "hardware", "hardware"]
    assert list(map(held, places.values())) == [
        [(0, 0)],
        [(0, 0), (0, 1), (0, 2), (0, 3)],
        [(0, 0), (1, 0), (1, 1)],
        [(1, 2)],
    ]


def test_groups_merge_on_a_node_and_a_variable_may_differ_between_nodes():
    first = variables({"NIC": "eth0"}, 0) + variables([{"NIC": "eth1"}, {"N": 1}], 1)
    second = variables({"N": "1"}, python_interpreter_path="py")
    groups = [group("a", "0-1", env_configs=first), group("b", 1, env_configs=second)]
    config = cluster(num_nodes=2, node_groups=groups)
    assert config.setup(0) == (None, {"NIC": "eth0"})
    assert config.setup(1) == ("py", {"NIC": "eth1", "N": "1"})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("0,1:0-3", "Start them at 1.*A comma starts a new segment"),
        ("0-1:0-200", "201 processes can't share 2 resources"),
        ("0:1", "Start them at 0"),
        ("0:0,1:2", "Start them at 1"),
        ("0-2,2", "does not come after resource 2"),
        ("3,1", "ascending"),
        ("3-1", "Write 1-3"),
        ("0-999999999", "too large"),
        ("0:0-999999999", "too large"),
        pytest.param("9" * 5000, "too large", id="endless"),
        ("0:all", "only resources can be 'all'"),
        ("all,3", "Use it alone"),
        ("0:0:0", "more than one colon"),
        ("0:", "not a rank"),
        (-1, "not a rank"),
        ("", "empty"),
        (True, "not a placement"),
        (1.5, "not a placement"),
        ([0, 1], "not a placement"),
        ({"node_group": "a"}, "has no placement"),
        ({"placment": 0}, "Did you mean 'placement'"),
        ({"placement": 0, "node_group": "arm"}, "no node group is labelled 'arm'.*mean 'arms'"),
        ({"placement": 0, "node_group": "arms,arms"}, "names a group twice"),
        ({"placement": 2, "node_group": "node"}, "has 2 whole nodes on nodes 0-1"),
        ({"placement": "0-1:0", "node_group": "node"}, "stays on one node"),
        ({"placement": 2, "node_group": "arms"}, "group arms has 2 hardware units on node 1"),
        ({"placement": "all:0-2", "node_group": "arms"}, "3 processes can't share 2"),
    ],
)
def test_a_bad_placement_is_refused_without_nodes(value, message):
    with pytest.raises(InputError, match=f"{KEY}.actor.*{message}"):
        cluster({"actor": value}, num_nodes=2, node_groups=[group("arms", 1, hardware=arms(1, 1))])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"placement": {"actr": 0}}, "actr' is not a component. Did you mean 'actor'"),
        ({"placement": {"actor,inference": 0}}, "no separate inference component. Remove"),
        ({"placement": {"critic": 0}}, "no separate critic"),
        ({"placement": {"agent": 0}}, "no separate agent"),
        ({"placement": {"actor, env": 0, "env": 1}}, "'env' is placed twice"),
        ({"placement": "0-1"}, "write auto, or name a component"),
        ({"num_nodes": 0}, "num_nodes=0 is not valid"),
        ({"num_nodes": 10**9}, "num_nodes=1000000000 is not valid"),
        ({"cpu_slots": 10**9}, "cpu_slots=1000000000 is not valid"),
        ({"wait": 10}, "wait=10: write a time"),
        ({"timeout": "soon"}, "timeout='soon': write a time"),
        ({"max_restarts": -1}, "max_restarts=-1 is not valid"),
        ({"offload": "maybe"}, "offload='maybe' is not valid"),
        ({"bucket_mb": 0}, "bucket_mb=0 is not valid"),
        ({"node_groups": group()}, "node_groups is not a list"),
    ],
)
def test_a_bad_key_is_refused(keys, message):
    with pytest.raises(InputError, match=rf"^cluster\..*{message}"):
        cluster(**keys)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["a"], r"\[0\]='a' is not valid. Write it as lines"),
        ([{"label": "a"}], "node_ranks is missing"),
        ([{"label": "a", "node_rank": 0}], "Did you mean 'node_ranks'"),
        ([group("node")], "'node' is reserved"),
        ([group("a,b")], "without commas"),
        ([group(), group()], r"\[1\].label: two groups"),
        ([group(node_ranks="0-2")], "cluster.num_nodes=3"),
        ([group(node_ranks="0-999999999")], "node_ranks: 0-999999999 is too large"),
        ([group(node_ranks="")], "empty"),
        ([group(env_configs={"node_ranks": 0})], "Write it as a list"),
        ([group(env_configs=[{"node_ranks": 0, "env_var": {}}])], "Did you mean 'env_vars'"),
        ([group(env_configs=variables({}, 1))], "does not have node 1"),
        ([group(env_configs=variables({}) * 2)], "an earlier entry covers node 0"),
        ([group(env_configs=variables(["A=1"]))], "Write `- NAME: value`"),
        ([group(env_configs=variables({"A=1": 1}))], "can't be set"),
        ([group(env_configs=variables({"A": None}))], "Give it text"),
        ([group(env_configs=variables([{"A": 1}, {"A": 2}]))], "A is set twice"),
        (
            [group(label, env_configs=variables({"A": label})) for label in "ab"],
            "on node 0, A is 'a' in group a and 'b' in group b",
        ),
        (
            [group(x, env_configs=variables({}, python_interpreter_path=x)) for x in "ab"],
            "python_interpreter_path is 'a' in group a",
        ),
        ([group(hardware=arms(0), ignore_hardware=True)], "Remove one"),
        ([group(hardware=arms())], "each unit needs"),
        ([group(hardware=arms(None))], "each unit needs"),
        ([group(hardware=arms(0) | {"typ": 1})], "Did you mean 'type'"),
        ([group(hardware=arms(1))], r"configs\[0\].node_rank: group a does not have node 1"),
        ([group(label, hardware=arms(0)) for label in "ab"], "group a already has the Franka"),
    ],
)
def test_a_bad_node_group_is_refused(groups, message):
    with pytest.raises(InputError, match=f"cluster.node_groups.*{message}"):
        cluster(num_nodes=2, node_groups=groups)


def test_one_group_object_listed_twice_is_refused():
    with pytest.raises(InputError, match="two groups"):
        cluster(node_groups=cluster(node_groups=[group()]).node_groups * 2)


@pytest.mark.parametrize(
    ("spec", "nodes", "message"),
    [
        ("0-8", gpus(0, 0), "8 CPU slots on nodes 0-1.*cluster.cpu_slots.*0-1:0-3"),
        ("2", gpus(0, 2), "has 2 devices on node 1. Use ranks below 2"),
        ("1-2:0", gpus(2, 2), "process 0 would hold resources 1-2, but those of node 0 end at 1"),
        ("all:0-2", gpus(2, 2), "3 processes can't share 4"),
        ("0", gpus(2), "lacks node 1"),
    ],
)
def test_a_placement_that_does_not_fit_the_nodes_is_refused(spec, nodes, message):
    config = cluster({"actor": spec}, num_nodes=2)
    with pytest.raises(InputError, match=message):
        place(config, nodes)


@pytest.mark.parametrize("spec", ["2:0", "0,2", "010", "0-1:0-3,3-5,7-10:7-14"])
def test_a_placement_stays_text_however_it_is_given(spec):
    inline = f"{{actor,rollout: {spec}, env: {spec}}}"
    nested = f"{{node_group: cluster, placement: {spec}}}"
    for config in (
        read("", f"{KEY}.actor,rollout={spec}"),
        read("", f"{KEY}.actor,rollout.placement={spec}"),
        read("", f"{KEY}.actor,rollout={nested}"),
        read("", f"{KEY}={inline}"),
        read("", f"cluster={{component_placement: {inline}}}"),
        read(f"cluster:\n  component_placement:\n    actor,rollout: &x {spec} # é\n    env: *x\n"),
        read(f"cluster:\n  component_placement:\n    actor, rollout:\n      placement: {spec}\n"),
        read(f"{KEY}: {inline}"),
        read(f"{KEY}.actor,rollout: {nested}"),
    ):
        assert config.entries()[0].names == ("actor", "rollout")
        assert {entry.spec for entry in config.entries()} == {spec}


def test_labels_ranks_and_variables_stay_text():
    config = read(
        f"{KEY}.actor: {{node_group: 010,node, placement: 0}}\ncluster.num_nodes: 3\n"
        "cluster.node_groups:\n- {label: 010, node_ranks: 0,2, "
        "env_configs: [{node_ranks: 2, env_vars: [A: 1.10, B: on]}]}"
    )
    assert config.entries()[0].groups == ("010", "node")
    assert (config.members("010"), config.setup(2)[1]) == ({0, 2}, {"A": "1.10", "B": "on"})


def test_other_keys_are_read_as_before():
    Path("a.yaml").write_text(f"a: &x 2:0\nb: {{c: 0,2}}\n{KEY}: {{actor: *x, env: 2:0}}")
    found = read_recipe("a.yaml", parse_arguments(["d=010"])).resolve()
    assert (found["a"], found["b"], found["d"]) == (120, {"c": 0, 2: None}, 8)
    with pytest.raises(InputError, match="is not a setting"):
        parse_arguments(["env.kwargs.a,b=1"])


@pytest.mark.parametrize("value", ["{actor, [x]: 1}", "&x {actor: *x}", "{actor: 0", "{0,2}"])
def test_odd_yaml_is_refused(value):
    with pytest.raises(InputError):
        read(f"{KEY}: {value}")
    with pytest.raises(InputError):
        read("", f"{KEY}={value}")


def test_an_unset_shell_variable_is_not_a_placement():
    with pytest.raises(InputError, match="empty"):
        read("", f"{KEY}.actor=")


def test_a_placement_and_auto_replace_each_other():
    Path("base.yaml").write_text(f"{KEY}: auto")
    for config in (
        read("", f"{KEY}=auto", f"{KEY}.actor=0"),
        read("extends: base.yaml", f"{KEY}.actor=0"),
        read("extends: base.yaml\ncluster: {component_placement: {actor: 0}}"),
    ):
        assert config.component_placement == {"actor": "0"}
    assert read(f"{KEY}.actor: 0", f"{KEY}=auto").component_placement == "auto"


@pytest.mark.parametrize(
    ("earlier", "words", "wanted"),
    [
        ("actor,rollout: all", ["actor=0-1"], {"rollout": "all", "actor": "0-1"}),
        ("actor, rollout: all", ["actor=0", "rollout=1"], {"actor": "0", "rollout": "1"}),
        ("actor: 0, rollout: 1", ["rollout,actor=2"], {"rollout,actor": "2"}),
        ("actor,env: 0", ["env=null"], {"actor": "0"}),
        (
            "actor,env: 0",
            ["env.node_group=node"],
            {"actor": "0", "env": {"node_group": ["node"], "placement": "0"}},
        ),
        (
            "actor,env: {node_group: node, placement: 0}",
            ["env.placement=0:0-1"],
            {
                "actor": {"node_group": ["node"], "placement": "0"},
                "env": {"node_group": ["node"], "placement": "0:0-1"},
            },
        ),
    ],
)
def test_an_override_takes_its_components_from_earlier_keys(earlier, words, wanted):
    config = read(f"{KEY}: {{{earlier}}}", *(f"{KEY}.{word}" for word in words))
    assert config.component_placement == wanted


def test_a_nested_layer_takes_its_components_too():
    draft = Draft("")
    draft.update({KEY: {"actor,rollout": "all"}})
    draft.update({"cluster": {"component_placement": {"actor": 0}}})
    assert draft.resolve()["cluster"]["component_placement"] == {"rollout": "all", "actor": 0}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{KEY}: {{actor,env: 0, env: 1}}", []),
        (f"{KEY}: {{actor,env: 0, env: 1}}", [f"{KEY}.actor=0"]),
        ("", [f"{KEY}.actor,env=0", f"{KEY}.env=1"]),
    ],
)
def test_a_name_repeated_within_a_layer_is_refused(text, words):
    with pytest.raises(InputError, match="placed twice"):
        read(text, *words)


def test_a_lost_device_moves_to_the_least_used_of_its_kind_in_its_groups():
    groups = [group("a", "0-4"), group("cpus", 5, ignore_hardware=True)]
    config = cluster(num_nodes=6, node_groups=groups)
    lost = Place(0, "device", (0, 1), ("a", "cpus"))
    alive = [Node(1, 4, "amd", 8), Node(2, 4, "nvidia", 1), *gpus(0, 0, 0, 2, 3, 8)[3:]]
    taken = [Place(3, "device", (0,)), Place(4, "device", (1,)), Place(4, "cpu", (0, 2))]
    moved = relocate(lost, config, alive, taken, "nvidia")
    assert moved == Place(4, "device", (0, 2), lost.groups)
    assert relocate(lost, config, [*alive[:2], alive[-1]], taken, "nvidia") is None
    for labels in ((), ("cluster",)):
        anywhere = Place(0, "device", (0, 1), labels)
        assert relocate(anywhere, config, alive, taken, "nvidia").node == 5


def test_cpu_slots_are_clipped_a_node_goes_anywhere_and_hardware_nowhere():
    config, alive = cluster(num_nodes=3), [Node(1, 2, "nvidia", 1), Node(2, 2)]
    taken = [Place(2, "cpu", (0,))]
    assert relocate(Place(0, "cpu", (4, 5, 6)), config, alive, taken, "cpu") == Place(
        1, "cpu", (0, 1)
    )
    assert relocate(Place(0, "cpu", (0,)), config, alive[1:], taken, "cpu").slots == (1,)
    whole = Place(0, "node", (), ("node",))
    assert relocate(whole, config, alive, [Place(1, "node", ())], "cpu").node == 2
    assert relocate(whole, config, [], [], "cpu") is None
    assert relocate(Place(0, "hardware", (0,)), config, alive, [], "cpu") is None


@pytest.mark.parametrize(
    ("placement", "wanted"),
    [
        (None, "collocated"),
        ({"actor": "0-3", "rollout": "0-3:0", "env": "0-3:0-7"}, "collocated"),
        ({"actor": "6-7", "rollout,env": "0-3"}, "disaggregated"),
        ({"actor": "0-7", "rollout": "4-7", "env": "0-3"}, "hybrid"),
        ({"actor": "0-3", "rollout": "3-4"}, "hybrid"),
    ],
)
def test_modes(placement, wanted):
    assert mode(place(cluster(placement), gpus(8))) == wanted


@pytest.mark.parametrize(
    ("spec", "nodes", "wanted"),
    [
        ("0-1", gpus(0), "2 processes on CPU slots 0-1 of node 0"),
        ("1-2", gpus(2, 2), "2 processes on device 1 of node 0 and device 0 of node 1"),
        ("all", gpus(*[8] * 128), "1024 processes on devices 0-7 of nodes 0-127"),
        ("all", gpus(*range(1, 46)), "1035 processes on 1035 devices of nodes 0-44"),
        ("0,2,4,6,8,10", gpus(12), "6 processes on devices 0,2,4,...,10 of node 0"),
    ],
)
def test_a_description_stays_short(spec, nodes, wanted):
    places = place(cluster({"actor": spec}, num_nodes=len(nodes)), nodes)
    assert describe(places) == f"actor: {wanted}\nrollout: {wanted}"


def test_with_nothing_placed_a_run_takes_no_more_than_it_can_use():
    assert len(place(cluster(), [Node(0, 64)], most=8)["rollout"]) == 8
    assert len(place(cluster({"actor": "all"}), [Node(0, 64)], most=8)["actor"]) == 64


@pytest.mark.parametrize("spec", ["0-1:0-3", {"node_group": "node", "placement": "0:0-1"}])
def test_actor_ranks_may_share_a_core_but_not_an_accelerator(spec):
    config = cluster({"actor": spec})
    require_one_group(place(config, gpus(0))["actor"], gpus(0))
    with pytest.raises(InputError, match="2 actor processes compute on device 0 of node 0"):
        require_one_group(place(config, gpus(2))["actor"], gpus(2))


def test_a_rank_does_not_move_onto_the_device_of_another():
    lost, alive = Place(0, "device", (0,)), gpus(0, 2)[1:]
    ranks, rollouts = [Place(1, "device", (0,))], [Place(1, "device", (1,))] * 2
    config = cluster(num_nodes=2)
    assert relocate(lost, config, alive, ranks + rollouts, "nvidia", ranks) == rollouts[0]
    assert relocate(lost, config, alive, [], "nvidia", ranks + rollouts) is None
