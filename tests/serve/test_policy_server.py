import base64
import contextlib
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgpack
import numpy as np
import pytest
from gymnasium import spaces
from support.deployed import MIXED, VECTOR, control, embodied, recurrent, seen_by, served, steered
from support.runs import cli, spawn, train
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import etude
from etude.core import wire
from etude.core.embodiment import Embodiment
from etude.policies.served import ServedPolicy
from etude.serve.policy.batcher import Batcher
from etude.serve.policy.model import Model

ZEROS = np.zeros(4, np.float32)


def close(found, wanted):
    assert (type(found), found.dtype, found.shape) == (type(wanted), wanted.dtype, wanted.shape)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def http(url, **options):
    return httpx.Client(
        base_url=url.replace("ws", "http"), trust_env=False, verify=False, **options
    )


@contextlib.contextmanager
def talking(url, **options):
    """Yield a function that sends a message or a frame, and returns the reply or the error."""
    with connect(url, proxy=None, **options) as line:
        line.recv()

        def ask(message):
            line.send(wire.pack(message) if isinstance(message, dict) else message)
            return reply if isinstance(reply := line.recv(10), str) else wire.unpack(reply)

        yield ask


@contextlib.contextmanager
def remote(model, **keys):
    with served(model, **keys) as url, contextlib.closing(etude.load(url)) as policy:
        yield policy


def until(holds):
    end = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < end
        time.sleep(0.005)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """The address of a server with two cameras, its policy, and an observation."""
    model = embodied(tmp_path_factory.mktemp("robot") / "model")
    keys = {"front": "rgb/top", "state": "joints,grip", "instruction": "goal"}
    with served(model, max_bytes=20_000, keys=keys) as url:
        yield url, (policy := etude.load(model)), seen_by(policy.embodiment)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return control(tmp_path_factory.mktemp("plain") / "model")


@pytest.fixture
def held(monkeypatch):
    """Yield a function that puts calls into one batch, behind a pass that is held up."""
    sizes, gate, batchers = [], threading.Event(), []
    answer, take = Model.answer, Batcher._take

    def gated(self, requests):
        sizes.append(len(requests))
        assert gate.wait(20)
        return answer(self, requests)

    def together(first, *calls):
        with monkeypatch.context() as patch, ThreadPoolExecutor(len(calls) + 1) as pool:
            patch.setattr(Model, "answer", gated)
            pool.submit(first)
            until(lambda: sizes)
            futures = [pool.submit(call) for call in calls]
            until(lambda: len(batchers[-1]._waiting) == len(calls))
            gate.set()
        return futures, sizes

    monkeypatch.setattr(Batcher, "_take", lambda self: batchers.append(self) or take(self))
    return together


def test_a_served_robot_policy_predicts_as_the_loaded_one(robot, monkeypatch):
    url, local, obs = robot
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # which would never answer
        monkeypatch.setenv("ws_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        policy = ServedPolicy(url, timeout=5)
    assert policy.embodiment == local.embodiment and policy.observation_space is None
    assert (policy.metadata["format"], policy.metadata["horizon"]) == (1, 3)
    close(policy.predict(obs), local.predict(obs))
    images = {name: np.stack([x, 255 - x]) for name, x in obs["images"].items()}
    batch = {"images": images, "state": np.eye(2, 3), "instruction": ["go", "stay there"]}
    close(policy.predict(batch), local.predict(batch))
    draws = [policy.predict(obs, deterministic=False) for _ in range(2)]
    assert not np.array_equal(*draws)
    with pytest.raises(etude.InputError, match=r"'state' has shape \(2,\)"):
        policy.predict(obs | {"state": [0, 0]})
    with pytest.raises(etude.InputError, match="at most 20000 bytes"):
        policy.predict(obs | {"state": np.zeros(10_000)})
    policy.close()
    with contextlib.closing(pickle.loads(pickle.dumps(policy))) as copy:
        close(copy.predict(obs), local.predict(obs))


@pytest.mark.parametrize("actions", [spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2, 2), float)])
def test_a_served_control_policy_keeps_its_spaces_and_its_robot(actions):
    body = Embodiment({}, 4, 2, 30.0, action_units=["rad", "m"])
    local = etude.load(control(Path("m"), MIXED, actions, card={"robot": body.to_json()}))
    with remote("m") as policy:
        assert (policy.observation_space, policy.action_space) == (MIXED, actions)
        assert policy.embodiment == body
        obs = MIXED.sample()
        close(policy.predict(obs), local.predict(obs))
        assert policy.infer(obs)["actions"].shape == (1, np.prod(actions.shape))
        with talking(policy.url) as ask:
            close(ask({"observation": obs})["action"], local.predict(obs))
            assert "out of range" in ask(obs | {"arm": (ZEROS, 0)})
            assert "whole numbers" in ask(obs | {"arm": (ZEROS, 1.5)})
        with pytest.raises(etude.InputError, match="Pass an observation of Dict"):
            policy.predict(ZEROS)


def test_steered_policies_and_classifiers_are_served():
    classifier = {"policy.head": "success", "policy.value_head": False}
    for model in steered(Path("dsrl"), "dsrl"), embodied(Path("c"), classifier, learns=False):
        with remote(model) as policy:
            obs = seen_by(policy.embodiment)
            close(policy.predict(obs), etude.load(model).predict(obs))


def test_the_keys_of_openpi_lerobot_and_the_user_mean_the_same(robot):
    url, local, obs = robot
    (front, wrist), state, text = obs["images"].values(), obs["state"], obs["instruction"]
    channel_first = {name: x.transpose(2, 0, 1) for name, x in obs["images"].items()}
    libero = {"observation/image": front, "observation/wrist_image": wrist}
    lerobot = {f"observation.images.{name}": x for name, x in obs["images"].items()}
    own = {"rgb": {"top": front}, "observation/wrist_image_left": wrist, "goal": text}
    with talking(url) as ask:
        for message in (
            libero | {"observation/state": state.astype(float), "prompt": text},
            {"images": channel_first, "state": state, "prompt": text.encode()},
            lerobot | {"observation.state": state, "task": np.array(text)},
            own | {"joints": state[:2], "grip": state[2]},
        ):
            close((reply := ask(message))["actions"], local.predict(obs))
    assert reply["server_timing"].keys() == {"infer_ms", "prev_total_ms"}


def test_http_takes_json_and_msgpack(robot):
    url, local, obs = robot
    front, wrist = obs["images"].values()
    coded = {"base64": base64.b64encode(wrist).decode(), "dtype": "uint8", "shape": wrist.shape}
    listed = {"images": {"front": front.tolist(), "wrist": coded}, "state": obs["state"].tolist()}
    with http(url) as client:
        assert client.get("/healthz").text == "OK\n"
        reply = client.post("/infer", json=obs | listed).json()
        close(np.float32(reply["actions"]), local.predict(obs))
        assert reply["version"] == client.get("/metadata").json()["version"]
        packed = {"content-type": "application/msgpack"}
        reply = client.post("/infer", content=wire.pack(obs), headers=packed)
        close(wire.unpack(reply.content)["actions"], local.predict(obs))
        nan = wire.pack_json(obs | {"state": [np.nan] * 3})
        bodies = b"{", b"[1]", b"[" * 5000, nan, b" " * 20_001
        statuses = [client.post("/infer", content=body).status_code for body in bodies]
        assert statuses == [400, 400, 400, 400, 413]


def test_a_bad_request_gets_its_reason_and_the_connection_goes_on(robot):
    url, local, obs = robot

    def array(dtype, shape, data=b"\0" * 8):
        entry = {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}
        return msgpack.packb({"state": entry})

    def with_front(image):
        return obs | {"images": obs["images"] | {"front": image}}

    empty = {"images": {name: x[None][:0] for name, x in obs["images"].items()}}
    cases = [
        ("{}", "binary frame"),
        (b"", "msgpack map"),
        (b"\xc1", "msgpack map"),
        (b"\x91" * 5000, "msgpack map"),
        (msgpack.packb([1]), "type list"),
        (array("|O", [1]), "type object"),
        (array("<f4", [10**9, 10**9]), "msgpack map"),
        (b"\0" * 20_001, "at most 20000 bytes"),
        ({}, "serve.keys.front=KEY"),
        (obs | {"state": [0, np.nan, 0]}, "NaN"),
        (obs | {"state": [0, 1e300, 0]}, "infinity"),
        (obs | {"state": [[0], [0, 1]]}, "no array of numbers"),
        (obs | {"state": np.zeros((2, 3))}, "batches of one length"),
        (obs | empty | {"state": np.zeros((0, 3))}, "not 0"),
        (obs | {"instruction": 5}, "as text"),
        (obs | {"instruction": "a" * 5000}, "4096"),
        (obs | {"instruction": ["a", "b"]}, "one for each"),
        (obs | {"deterministic": "no"}, "true or false"),
        (with_front(np.zeros((4, 4, 3), np.uint8)), "trained on (8, 12, 3)"),
        (with_front(obs["images"]["front"] / 255), "uint8"),
    ]
    with talking(url) as ask:
        for message, reason in cases:
            assert reason in ask(message)
        close(ask(obs)["actions"], local.predict(obs))
        with pytest.raises(ConnectionClosed):
            ask(b"\0" * 2**21)
    with talking(url) as ask:
        close(ask(obs)["actions"], local.predict(obs))


def test_waiting_requests_share_a_pass_and_a_failure_stays_with_its_own(held):
    local = etude.load(control(Path("m"), keys={"policy.normalize_obs": False}, change=_fragile))
    seen = [ZEROS, ZEROS + 1, np.float32([3e38, -3e38, 0, 0]), np.stack([ZEROS - 1, ZEROS + 2])]
    with served("m") as url, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(etude.load(url))) for _ in seen]
        calls = [lambda c=c, x=x: c.predict(x) for c, x in zip(clients, seen, strict=True)]
        (first, failed, last), sizes = held(*calls)
    assert sizes == [1, 3, 1, 1, 1]
    assert "gave a NaN" in str(failed.exception())
    close(first.result(), local.predict(seen[1]))
    close(last.result(), local.predict(seen[3]))


def _fragile(policy):
    """Make huge observations overflow into a NaN."""
    policy.network.actor[0].weight[0] = 2.0


def test_a_memory_belongs_to_its_connection_also_in_a_batch(held):
    locals_ = [etude.load(recurrent(Path("m")))] + [etude.load("m") for _ in range(3)]
    with served("m", batch_size=2) as url, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(etude.load(url))) for _ in locals_]
        for steps, (client, local) in enumerate(zip(clients, locals_, strict=True)):
            for _ in range(steps):
                close(client.predict(ZEROS + steps), local.predict(ZEROS + steps))
        futures, sizes = held(*[lambda c=client: c.predict(ZEROS) for client in clients])
        assert sizes == [1, 2, 1]
        for future, local in zip(futures, locals_[1:], strict=True):
            close(future.result(), local.predict(ZEROS))
        with pytest.raises(etude.InputError, match="Reset it"):
            client.predict(np.zeros((2, 4)))
        close(client.predict(ZEROS), local.predict(ZEROS))
        client.reset(), local.reset()
        web, memory = stack.enter_context(http(url)), None
        for _ in range(2):
            close(client.predict(ZEROS), wanted := local.predict(ZEROS))
            reply = web.post("/infer", json={"state": [0] * 4, "memory": memory}).json()
            close(np.float32(reply["action"]), wanted)
            memory = reply["memory"]


def test_it_follows_a_run_that_is_training_without_failing_a_request():
    keys, replies, done = {"train.checkpoint_every": 1, "train.keep": 1}, {}, threading.Event()
    train(keys | {"train.iterations": 1})
    with remote("run", reload_every=0.01) as policy, ThreadPoolExecutor(1) as pool:

        def ask():
            while not done.wait(0.002):
                replies[policy.infer(ZEROS)["version"]] = True

        def wait_for_the_last_checkpoint(metrics, _):
            until(lambda: asking.done() or len(replies) >= metrics["iteration"] - 1)

        asking = pool.submit(ask)
        try:
            train(keys | {"train.iterations": 3}, callbacks=[wait_for_the_last_checkpoint])
            final = Model(Path("run"), "cpu", False).facts["version"]
            until(lambda: asking.done() or final in replies)
        finally:
            done.set()
        assert asking.exception() is None and len(replies) == 3
        assert policy.metadata["version"] == final


def test_a_damaged_or_unfitting_model_leaves_the_old_one_serving():
    def damage():
        with Path("m/model.safetensors").open("r+b") as file:
            file.truncate(100)

    def poison(policy):
        policy.network.actor[0].bias.fill_(np.nan)

    old = etude.load(model := control(Path("m"))).predict(ZEROS)
    with remote(model) as policy, http(policy.url) as web:
        for spoil, reason in (
            (damage, "damaged"),
            (lambda: shutil.rmtree(model), "no run or model"),
            (lambda: control(model, spaces.Box(-1, 1, (5,))), "another observation_space"),
            (lambda: recurrent(model), "another memory_size"),
            (lambda: control(model, change=poison), "NaN"),
        ):
            spoil()
            reply = web.post("/reload")
            assert reply.status_code == 409 and reason in reply.text
            close(policy.predict(ZEROS), old)
        new, before = etude.load(control(model, seed=1)), policy.metadata["version"]
        version = web.post("/reload").json()["version"]
        close(policy.predict(ZEROS), new.predict(ZEROS))
        assert before != version == policy.metadata["version"]


def test_web_pages_are_refused_without_a_token(robot):
    url, page = robot[0], "http://example.test"
    with pytest.raises(InvalidStatus, match="403"), talking(url, origin=page):
        pass
    with http(url, headers={"origin": page}) as web:
        assert web.post("/reload").status_code == 403


def test_a_token_guards_all_but_the_health_check(plain, monkeypatch):
    monkeypatch.setenv("ETUDE_SERVE_TOKEN", "secret")
    with remote(plain, max_clients=2) as policy, http(policy.url) as web:
        paths = "/healthz", "/metadata", "/reload"
        assert [web.get(path).status_code for path in paths] == [200, 401, 401]
        assert web.get("/metadata", headers={"authorization": "Bearer secret"}).is_success
        assert policy.observation_space == VECTOR
        with contextlib.closing(etude.load(policy.url)), pytest.raises(etude.EtudeError) as full:
            etude.load(policy.url)
        assert "429" in str(full.value)
        monkeypatch.setenv("ETUDE_SERVE_TOKEN", "wrong")
        with pytest.raises(etude.InputError, match="ETUDE_SERVE_TOKEN"):
            etude.load(policy.url)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["serve.host=0.0.0.0"], "Put a token in ETUDE_SERVE_TOKEN"),
        (["serve.prot=1"], "Did you mean 'serve.port'?"),
        (["serve.batch_size=0"], "greater than 0"),
        (["serve.keys.top=a"], "takes no 'top'"),
        (["--fresh"], "for a language model"),
    ],
)
def test_bad_keys_are_refused(plain, words, reason, capsys, monkeypatch):
    monkeypatch.delenv("ETUDE_SERVE_TOKEN", raising=False)
    assert cli("serve", plain, "serve.port=0", *words) == 2
    assert reason in capsys.readouterr().err


def test_a_network_of_the_user_needs_trust(capsys):
    control(Path("m"), keys={"policy.name": "support.networks:Plain"}, actions=spaces.Discrete(2))
    assert cli("serve", "m", "serve.port=0") == 2
    assert "--trust" in capsys.readouterr().err
    with remote("m", trust=True) as policy:
        close(policy.predict(ZEROS), etude.load("m", trust=True).predict(ZEROS))


def test_the_client_reports_a_silent_or_lost_server_and_connects_again(plain, monkeypatch):
    local, gate, answer = etude.load(plain), threading.Event(), Model.answer
    with served(plain) as url:
        policy, port = ServedPolicy(url), int(url.rpartition(":")[2])
        monkeypatch.setattr(Model, "answer", lambda *given: gate.wait(20) and answer(*given))
        policy.timeout = 0.05
        with pytest.raises(etude.EtudeError, match=r"silent for 0\.05 s"):
            policy.predict(ZEROS)
        gate.set()
        policy.timeout = 20
        close(policy.predict(ZEROS + 1), local.predict(ZEROS + 1))  # and not the late reply
    with pytest.raises(etude.EtudeError, match="no connection"):
        policy.predict(ZEROS)
    with served(recurrent(Path("m")), port=port), pytest.raises(etude.EtudeError, match="another"):
        policy.predict(ZEROS)
    with served(plain, port=port), contextlib.closing(policy):
        close(policy.predict(ZEROS), local.predict(ZEROS))
    with pytest.raises(etude.InputError, match="ws://HOST:PORT"):
        etude.load("ws://127.0.0.1:port")


OPENPI = """
import sys
import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

client = WebsocketClientPolicy(sys.argv[1], api_key="secret")
assert client.get_server_metadata()["embodiment"]["action_units"] == ["rad", "m"]
obs = dict(np.load("obs.npz")) | {"prompt": "go"}
try:
    client.infer({})
except RuntimeError as error:
    print(error)
reply = client.infer(obs)
assert reply["server_timing"]["infer_ms"] > 0
np.save("actions.npy", reply["actions"])
"""


@pytest.mark.extras
def test_the_real_openpi_client_drives_the_command(monkeypatch):
    # It asks for NumPy 1, which it does not need.
    install = "-m pip install --quiet --no-deps --target client openpi-client==0.1.2"
    monkeypatch.setenv("ETUDE_SERVE_TOKEN", "secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    local = etude.load(embodied(Path("m"), {"env.kwargs": {"height": 224, "width": 224}}))
    obs = seen_by(local.embodiment, instruction="go")
    keys = "observation/image", "observation/wrist_image", "observation/state"
    np.savez("obs.npz", **dict(zip(keys, [*obs["images"].values(), obs["state"]], strict=True)))
    with spawn("serve", "m", "serve.port=0") as server:
        try:
            subprocess.run([sys.executable, *install.split()], check=True)
            url = next(word for word in server.stdout.readline().split() if "ws://" in word)
            monkeypatch.setenv("PYTHONPATH", "client")
            said = subprocess.check_output([sys.executable, "-c", OPENPI, url], text=True)
            assert "lacks images/front" in said
            close(np.load("actions.npy"), local.predict(obs))

            policy = ServedPolicy(url, timeout=0.5)
            server.send_signal(signal.SIGSTOP)
            with pytest.raises(etude.EtudeError, match="silent"):  # too much for any buffer
                policy.predict(obs | {"state": np.zeros(2_000_000)})
        finally:
            server.send_signal(signal.SIGCONT)
            server.terminate()
        assert server.wait(20) == 128 + signal.SIGTERM
        assert "Traceback" not in server.stdout.read()


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.parametrize("kind", ["pi0", "pi05"])
def test_pi0_answers_alike_alone_and_in_a_batch(kind, held):
    from support.vla_models import save_tiny_pi0

    keys = {"policy.name": kind, "policy.model": str(save_tiny_pi0(Path("base"), kind))}
    local = etude.load(embodied(Path("m"), keys))
    seen = [seen_by(local.embodiment, i, "put the block " * i) for i in range(3)]
    with served("m") as url, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(etude.load(url))) for _ in seen]
        calls = [lambda c=c, x=x: c.predict(x) for c, x in zip(clients, seen, strict=True)]
        futures, sizes = held(*calls)
    assert sizes == [1, 2]
    for future, obs in zip(futures, seen[1:], strict=True):
        close(future.result(), local.predict(obs))
    with pytest.raises(etude.InputError, match="tokenizer"):
        etude.export("m", "onnx", "out")
