"""Whatever the parsers are given, they answer or refuse. HYPOTHESIS_PROFILE=long tries harder."""

import contextlib
import json

import msgpack
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

from etude.cluster.placement import Node, place
from etude.core import wire
from etude.core.config import fields
from etude.core.errors import InputError
from etude.core.recipe import parse_arguments, read_recipe
from etude.policies.contract import Part
from etude.policies.tool_calls import read_calls
from etude.run.job import Job
from etude.run.tasks.control import ControlRecipe
from etude.serve.policy.requests import Reader


def strung(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


def trees(keys, leaves):
    def grown(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(
            st.sampled_from(keys), inner, max_size=4
        )

    plain = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats()
    return st.recursive(plain | leaves, grown, max_leaves=8)


KEYS = [key for key, _, _ in fields(ControlRecipe)]
KEYS += [*sorted({key.rpartition(".")[0] for key in KEYS} - {""}), "seed.x", "env.kwargs.a.b"]
VALUES = strung(
    *"[]{},:'\"\\ -.#&*!?|>%@\n\0\udc80", "${", "seed", "1", "0", "e999", "null", "nan", "true",
    "a", "9" * 5000, "!!binary ", "???", "oc.env:", "2020-13-45", "<<", "1h",
)  # fmt: skip


@given(st.lists(st.tuples(st.sampled_from(KEYS), VALUES).map("=".join), min_size=1, max_size=2))
@example(["seed=" + "9" * 5000])
def test_overrides(words):
    with contextlib.suppress(InputError):
        job = Job(read_recipe("ppo-cartpole", parse_arguments(words)))
        assert json.loads(json.dumps(job.settings())) == job.settings()


COMPONENTS = strung("actor", "env", "rollout", ",", " ", most=3)
SPECS = strung(*"017-:, ٣", "all", "node", "9" * 30)


@given(st.dictionaries(COMPONENTS, trees(["placement", "node_group", "x"], SPECS), max_size=3))
def test_placements(mapping):
    block = {"cluster": {"num_nodes": 2, "component_placement": mapping}}
    with contextlib.suppress(InputError):
        config = Job(read_recipe("ppo-cartpole", block)).recipe.cluster
        assert all(place(config, [Node(rank, 8, "cuda", 4) for rank in range(2)]).values())


CALLS = trees(["name", "arguments"], st.sampled_from(["add", "", "\ud800", "</tool_call>"]))
PIECES = st.sampled_from(["<tool_call>", "</tool_call>", "[" * 3000, "9" * 5000, "\n", "}", "é"])


@given(
    st.lists(PIECES | CALLS.map(json.dumps).map("<tool_call>{}".format), max_size=5).map("".join)
)
def test_tool_calls(text):
    rest, calls = read_calls(text)
    assert len(calls) <= text.count("<tool_call>") and len(rest) <= len(text)
    for call in calls:
        assert f"{call['name']}{call['arguments']}".encode() is not None


PARTS = [
    Part("images/top", spaces.Box(0, 255, (1, 2, 3), np.uint8)),
    Part("state", spaces.Box(-1, 1, (2,))),
]
READER = Reader(PARTS, {"kind": "embodied", "memory_size": 2}, {"state": ["a", "b"]})
GOOD = {"images": {"top": [[[0] * 3] * 2]}, "state": [0.5, 0]}
NAMES = [
    "images",
    "top",
    "state",
    "prompt",
    "memory",
    "deterministic",
    "a",
    "b",
    "base64",
    "dtype",
    "shape",
]
TEXTS = st.sampled_from(
    ["", "AAAA", "AAAAAAAAAAA=", "<f4", "u1", "O", "U1", "S0", "f4,f4", "(2,)f4", "é"]
)


@pytest.mark.parametrize("as_json", [False, True])
@given(data=st.data())
def test_wire_messages(as_json, data):
    leaves = TEXTS
    if not as_json:
        array = {b"__ndarray__": st.just(True), b"data": st.binary(max_size=8), b"dtype": TEXTS}
        array[b"shape"] = st.lists(st.integers(-2, 3), max_size=4)
        number = {b"__npgeneric__": st.just(True), b"dtype": TEXTS, b"data": trees(NAMES, TEXTS)}
        leaves |= (
            st.binary(max_size=3) | st.fixed_dictionaries(array) | st.fixed_dictionaries(number)
        )
    message = GOOD | data.draw(
        st.dictionaries(st.sampled_from(NAMES), trees(NAMES, leaves), max_size=2)
    )
    sent = bytearray(json.dumps(message).encode() if as_json else msgpack.packb(message))
    for place_, byte in data.draw(
        st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=1)
    ):
        sent[place_ % len(sent)] = byte
    with contextlib.suppress(InputError):
        request = READER.read(wire.unpack(bytes(sent), as_json=as_json))
        assert [x.shape[1:] for x in request.arrays] == [(1, 2, 3), (2,)]
        assert np.isfinite(request.arrays[1]).all()
