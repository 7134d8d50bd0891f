"""Real vLLM and SGLang servers on the CPU. A start takes a minute, so each test does much."""

import contextlib
import copy
import io
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from PIL import Image
from support.editor import editor_of, work
from support.language import END, save_tiny_model, save_tiny_vlm, tiny_policy
from support.runs import metrics, spawn, words
from support.serving import answers, gone, group, listens, nudge, open_engine, until

import etude
from etude.engines.choice import _DIALECTS
from etude.engines.interface import Request
from etude.engines.servers.engine import ServerEngine
from etude.policies.passage import shared_prompts, table

pytestmark = pytest.mark.servers
ROOT = Path(__file__).parents[2]
WIDE = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64}  # vLLM has no narrower heads
CLOSE, FAR = 1e-4, 0.05
REQUESTS = [Request([3, 4, 5 + key % 3] * 50, key) for key in range(8)]  # they fill a cache block


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def name(request):
    return request.param


def local(name, folder="server"):
    return {"python": str(ROOT / f".venv-{name}/bin/python"), "folder": str(folder)}


@pytest.fixture
def run(grpo, name):
    return grpo | {
        "policy.model": str(save_tiny_model("wide", **WIDE)),
        "rollout.engine": name,
        **{f"rollout.server.{key}": value for key, value in local(name).items()},
        "data.system_prompt": "add the numbers " * 9,
        "algorithm.lr": 1e-2,
        "eval.episodes": 0,
    }


@torch.no_grad()
def gap(policy, requests, completions, temperature):
    """Return how far the server's log-probabilities are from the trainer's, at most."""
    tokens, length = table([completion.tokens for completion in completions])
    prompts = shared_prompts([r.prompt for r in requests], [r.images for r in requests])
    obs = {"prompts": prompts, "prompt": torch.arange(len(requests)), "length": length}
    policy.temperature = temperature
    served = table([completion.logprobs for completion in completions])[0]
    return float((policy.evaluate(obs, tokens)["logprob"] - served).abs().max())


class Witness:
    """Scores each turn's answers under the trainer's weights, and under those of the turn before.

    It kills the server during the turns in `kills`, with the requests already queued.
    """

    def __init__(self, monkeypatch, kills=()):
        self.fresh, self.stale, self.leaders, self._before = [], [], [], None
        submit, turn, asked = ServerEngine.submit, ServerEngine.turn, []

        def submitting(engine, requests, config):
            leader = engine.server.process.pid
            if kill := len(self.fresh) in kills and not asked:
                os.kill(leader, signal.SIGSTOP)
            asked.extend(zip(requests, pending := submit(engine, requests, config), strict=True))
            if kill:
                until(pending[0].running)
                os.kill(leader, signal.SIGKILL)
            return pending

        @contextlib.contextmanager
        def turning(engine):
            with turn(engine):
                yield
            requests, completions = zip(*((r, p.result()) for r, p in asked), strict=True)
            seen = requests, completions, engine.config.temperature
            self.fresh.append(gap(engine.policy, *seen))
            self.stale += [gap(self._before, *seen)] if self._before else []
            self._before = copy.deepcopy(engine.policy)
            self.leaders.append(engine.server.process.pid)
            asked.clear()

        monkeypatch.setattr(ServerEngine, "submit", submitting)
        monkeypatch.setattr(ServerEngine, "turn", turning)

    def assert_in_step(self, turns, close=CLOSE):
        print("gaps:", self.fresh, "with stale weights:", self.stale)
        assert len(self.fresh) == len(metrics()) == turns
        assert max(self.fresh) < close and min(self.stale) > FAR
        until(lambda: not any(map(group, self.leaders)))


def test_grpo_at_a_temperature_with_sleep_and_a_killed_server(run, monkeypatch, capsys):
    witness = Witness(monkeypatch, kills=[2])
    keys = {"rollout.temperature": 0.7, "rollout.server.sleep": True, "algorithm.lr": 3e-3}
    etude.train("grpo", run | keys)
    assert capsys.readouterr().err.count("was lost") == 1
    witness.assert_in_step(4)
    assert [witness.leaders.index(leader) for leader in witness.leaders] == [0, 0, 2, 2]
    assert [path.suffix for path in Path("server").iterdir()] == [".log"]


def test_grpo_with_lora_and_top_p(run, monkeypatch):
    witness = Witness(monkeypatch)
    keys = {"policy.lora": 4, "policy.lora_alpha": 8, "rollout.top_p": 0.8}
    etude.train("grpo", run | keys | {"rollout.server.sleep": True})
    witness.assert_in_step(4)


def test_grpo_on_a_pretrained_model(run, monkeypatch):
    witness = Witness(monkeypatch)
    keys = {"policy.model": "HuggingFaceTB/SmolLM2-135M-Instruct", "algorithm.lr": 1e-4}
    etude.train("grpo", run | keys | {"rollout.max_new_tokens": 12, "train.iterations": 3})
    witness.assert_in_step(3, close=1e-3)


def test_an_agent_is_stopped_by_the_server(run, name, monkeypatch):
    lengths, kind = [], _DIALECTS[name]
    ask = kind.ask

    def counting(*arguments):
        lengths.append(len((answer := ask(*arguments)).tokens))
        return answer

    async def agent(episode):
        said = await episode.complete(episode.prompt, stop=[*"012345", "ab"])
        return await episode.complete(f"{episode.prompt}{said}?", stop=[*"012345"])

    witness, keys = Witness(monkeypatch), {"rollout.max_new_tokens": 200, "train.iterations": 2}
    monkeypatch.setattr(kind, "ask", counting)
    etude.train("agent", run | keys, agent=agent, reward=lambda text, row: len(text))
    witness.assert_in_step(2)
    assert sum(lengths) == round(sum(12 * line["completion_length"] for line in metrics()))


def test_an_editor_is_served(run):
    keys = {k: v for k, v in run.items() if k.startswith(("rollout", "policy", "train"))}
    keys |= {"algorithm.prompts": 4, "serve.port": 0, "out": "served"}
    with spawn("serve", keys.pop("policy.model"), *words(keys)) as server:
        try:
            editor = editor_of(server)
            work(editor, list("abcdefghijklmnop"), lambda text: text < "k", clients=4)
            assert server.wait(120) == 0 and len(metrics("served")) == 4
        finally:
            server.kill()


def picture(seed, height=56, width=56, channels=3):
    file, shape = io.BytesIO(), (height, width, channels)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)).save(
        file, "png"
    )
    return file.getvalue()


def test_images_are_seen_as_the_trainer_sees_them(name):
    # SGLang takes patches of any size but the published one for finished embeddings.
    tower = {"hidden_size": 64, "intermediate_size": 64, "patch_size": 14, "window_size": 56}
    folder = save_tiny_vlm("model", text=WIDE | {"num_attention_heads": 2}, vision=tower)
    size = {"shortest_edge": 28**2, "longest_edge": 112**2}
    transformers.Qwen2VLImageProcessorPil(size=size).save_pretrained(folder)
    policy = etude.load(folder)

    def ask(key, *images):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": "how many?"}]
        tokens = policy.encode([{"role": "user", "content": content}])
        return Request(policy.sight.expand(tokens, images), key, images)

    requests = [ask(0, picture(0)), ask(1, picture(1)), ask(2, picture(2, 150, 230), picture(0))]
    requests += [ask(3, picture(3, 50, 70, channels=4)), ask(4)]
    with open_engine(policy, name, server=local(name)) as engine:
        for _ in range(2):
            completions = answers(engine, requests)
            print("gap:", found := gap(policy, requests, completions, 1.0))
            assert found < CLOSE
            assert gap(policy, requests[1::-1], completions[:2], 1.0) > FAR
            nudge(policy.model.model.visual)  # what the server has cached of the images is then old
            assert gap(policy, requests, completions, 1.0) > FAR


def test_no_process_outlives_a_killed_trainer(run):
    trainer = spawn("train", "grpo", *words(run | {"train.iterations": 10**6}))
    try:
        until(lambda: metrics() or trainer.poll() is not None, 600)
        assert trainer.poll() is None, trainer.stdout.read()
        family = psutil.Process(trainer.pid).children(recursive=True)
        leaders = {os.getpgid(process.pid) for process in family} - {os.getpgid(0)}
        family += [process for leader in leaders for process in group(leader)]
    finally:
        trainer.kill()
        trainer.communicate()
    assert len(leaders) == 1
    until(lambda: gone(family))
    assert [path.suffix for path in Path("server").iterdir()] == [".log"]


class TestOneServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(name, tmp_path_factory):
        policy = tiny_policy(**WIDE, max_position_embeddings=4096)
        policy.model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=2.0)
        with open_engine(policy, name, server=local(name, tmp_path_factory.mktemp(name))) as engine:
            answers(engine, REQUESTS)
            yield engine

    def test_it_listens_on_loopback_only(self, engine):
        family = group(engine.server.process.pid)
        assert {address for process in family for address in listens(process.pid)} == {"127.0.0.1"}

    def test_keys_decide_samples_and_stop_tokens_end_them(self, engine):
        first = answers(engine, REQUESTS, max_new_tokens=30)
        again = answers(engine, REQUESTS[::-1], max_new_tokens=30)[::-1]
        assert [c.tokens for c in first] == [c.tokens for c in again]
        assert len({tuple(c.tokens) for c in first}) == len(first)
        assert {c.finished for c in first} == {True, False}
        for c in first:
            assert END not in c.tokens[:-1] and c.finished == (c.tokens[-1] == END)
            assert c.finished or len(c.tokens) == 30
        assert gap(engine.policy, REQUESTS, first, 1.0) < CLOSE

    def test_greedy_answers_are_the_built_in_engines(self, engine):
        served = answers(engine, REQUESTS, temperature=0.0)
        with open_engine(engine.policy, "builtin") as own, own.turn():
            expected = own.generate(REQUESTS, engine.config.model_copy(update={"temperature": 0}))
        assert [c.tokens for c in served] == [c.tokens for c in expected]
        assert gap(engine.policy, REQUESTS, served, 1.0) < CLOSE

    @torch.no_grad()
    def test_top_p_with_a_temperature(self, engine, name):
        completions = answers(engine, REQUESTS, temperature=0.6, top_p=0.7)
        for request, completion in zip(REQUESTS, completions, strict=True):
            logits = engine.policy.model(torch.tensor([[*request.prompt, *completion.tokens]]))
            p = (logits.logits[0, len(request.prompt) - 1 : -1] / 0.6).softmax(-1)
            kept = ((p[:, None] > p[..., None]) * p[:, None]).sum(-1) < 0.7
            chosen = range(len(p)), completion.tokens
            assert kept[chosen].all()
            expected = p[chosen] / ((p * kept).sum(-1) if name == "vllm" else 1)
            assert completion.logprobs == pytest.approx(expected.log().tolist(), abs=CLOSE)

    def test_abort_returns_what_there_is_and_spares_the_others(self, engine):
        request = Request([3, 4, 5], 0)
        long = engine.config.model_copy(update={"temperature": 0.0, "max_new_tokens": 4000})
        with engine.turn():
            (endless,) = engine.submit([request], long)
            engine.generate(REQUESTS, engine.config)  # these join while it decodes
            others = engine.submit(REQUESTS, engine.config)
            engine.abort([endless])
            cut = endless.result()
            assert not any(each.result().aborted for each in others)
        assert cut.aborted and not cut.finished and 0 < len(cut.tokens) < 4000
        assert gap(engine.policy, [request], [cut], 1.0) < 1e-3

    def test_a_prompt_that_is_too_long_is_refused_and_harms_nothing(self, engine):
        leader = engine.server.process.pid
        with pytest.raises(etude.EtudeError, match="refused a request"):
            answers(engine, [Request([3] * 5000, 0)])
        assert gap(engine.policy, REQUESTS, answers(engine, REQUESTS), 1.0) < CLOSE
        assert engine.server.process.pid == leader

    def test_a_server_at_a_url_gets_the_weights_and_is_left_running(
        self, engine, name, monkeypatch
    ):
        policy, url = tiny_policy(**WIDE, max_position_embeddings=4096), engine.server.client.url
        refused = pytest.raises(etude.InputError, match=r"status 401.*ETUDE_ENGINE_API_KEY")
        with refused, open_engine(policy, name, url=url) as guest:
            answers(guest, REQUESTS)
        assert engine.server.client.key not in engine.server.log.read_text()
        monkeypatch.setenv("ETUDE_ENGINE_API_KEY", engine.server.client.key)
        policy.add_lora(4)
        refused = pytest.raises(etude.InputError, match="--enable-lora")
        with refused, open_engine(policy, name, url=url) as guest:
            answers(guest, REQUESTS)
        keys = {"merge_lora": True, "sleep": True}
        with open_engine(policy, name, url=url, server=keys) as guest:
            for _ in range(2):
                nudge(policy, 0.1)
                completions = answers(guest, REQUESTS)
                assert gap(policy, REQUESTS, completions, 1.0) < CLOSE
                assert gap(engine.policy, REQUESTS, completions, 1.0) > FAR
        if name == "vllm":
            tied = open_engine(tiny_policy(**WIDE, tie_word_embeddings=True), name, url=url)
            with pytest.raises(etude.InputError, match="tied to the embeddings"), tied as guest:
                answers(guest, REQUESTS)
        assert engine.server.process.ending() is None
