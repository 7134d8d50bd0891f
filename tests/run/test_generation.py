import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support.runs import cli, metrics, stop_after

import etude
from etude.core.errors import EtudeError, InputError
from etude.core.rng import Rng
from etude.data import captions

pytestmark = pytest.mark.extras
PROMPT = "red cross, top left"


@pytest.fixture(scope="module")
def tiny():
    from support import diffusion

    return diffusion


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    return {f: tiny.saved(getattr(tiny, f)(), tmp_path_factory.mktemp(f)) for f in ("sd3", "wan")}


@pytest.fixture
def keys(tiny, models):
    return tiny.settings(models["sd3"], "sd3")


def opened(folder):
    from diffusers import DiffusionPipeline

    return DiffusionPipeline.from_pretrained(folder)


def noise_of(policy, key=0):
    return policy.noise(Rng(torch.tensor([key])))


def assert_same_picture(mine, theirs):
    assert mine.dtype == np.uint8 and mine.shape == theirs.shape
    assert np.abs(mine - theirs).max() < 0.52


@pytest.mark.parametrize(
    ("family", "recipe", "guidance"),
    [
        ("sd3", "flow-grpo", {"rollout.guidance": 3.0, "rollout.negative_prompt": "blue"}),
        ("wan", "nft", {"rollout.guidance": 3.0, "rollout.guidance_2": 2.0}),
    ],
)
def test_diffusers_draws_the_same_from_the_result_and_from_its_adapter(
    tiny, models, family, recipe, guidance
):
    keys, pictures = tiny.settings(models[family], family) | guidance, []

    def reward(pixels, row):
        pictures.append(pixels)
        return tiny.redness(pixels, row)

    etude.train(recipe, keys, reward=reward)
    last = json.loads(Path("run/completions.jsonl").read_text().splitlines()[-1])
    policy = etude.load("run")

    def drawn(pipeline):
        return tiny.drawn_by_diffusers(
            pipeline, last["prompt"], noise_of(policy, last["key"]), keys
        )

    assert_same_picture(pictures[-1], drawn(opened("run/model")))
    base = opened(models[family])
    assert np.abs(pictures[-1] - drawn(base)).max() > 1.5
    etude.export("run", "adapter", "lora")
    base.load_lora_weights("lora")
    if family == "wan":
        assert np.abs(pictures[-1] - drawn(base)).max() > 1
        base.load_lora_weights("lora/transformer_2", "late", load_into_transformer_2=True)
    assert_same_picture(pictures[-1], drawn(base))
    sheet = Image.open("run/samples.png")
    assert sheet.height > 2 * 96 and sheet.width > 4 * 96


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd3", {"use_dynamic_shifting": True}),
        pytest.param("wan", {"two": False, "expand_timesteps": True}, marks=pytest.mark.long),
    ],
)
def test_other_forms_of_the_pipelines_draw_as_in_diffusers(tiny, family, options):
    from etude.run.reopen import reopen

    pipeline = getattr(tiny, family)(**options)
    keys = tiny.SIZES[family] | {
        "rollout.guidance": 1.0,
        "eval.flow_steps": 3,
        "rollout.text_length": 6,
    }
    job = reopen(tiny.saved(pipeline, "model"), keys, {}, False)[0]
    job.place()
    theirs = tiny.drawn_by_diffusers(pipeline, PROMPT, noise_of(job.policy), keys)
    assert_same_picture(job.policy.predict(PROMPT), theirs)


@pytest.mark.parametrize(
    ("family", "recipe", "changes"),
    [
        ("sd3", "nft", {"policy.lora": 0, "algorithm.trail_ramp": 0.3}),
        ("wan", "flow-grpo", {}),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(tiny, models, family, recipe, changes):
    keys = tiny.settings(models[family], family) | changes | {"eval.episodes": 0}
    etude.train(recipe, keys | {"out": "whole"})
    etude.train(recipe, keys, callbacks=stop_after(1))
    halfway = tiny.trained_weights("run")
    etude.train(recipe, keys)
    found = tiny.trained_weights("run")
    torch.testing.assert_close(found, tiny.trained_weights("whole"), rtol=0, atol=0)
    assert [m | {"elapsed_s": 0} for m in metrics()] == [
        m | {"elapsed_s": 0} for m in metrics("whole")
    ]
    for name, tensors in found.items():
        assert any(not torch.equal(x, halfway[name][key]) for key, x in tensors.items())


def test_a_run_and_its_checkpoint_evaluate_predict_and_export_alike(tiny, keys, capsys):
    summary = etude.train("nft", keys | {"reward.plus": {"compressibility": 0.01}}).summary
    assert {"reward/redness", "reward/compressibility", "kl"} <= metrics()[0].keys()
    checkpoint = "run/checkpoints/00000002"
    with pytest.raises(InputError, match="--trust"):
        etude.evaluate("run")
    assert etude.evaluate(checkpoint, trust=True) == summary["eval"]
    etude.export(checkpoint, "hf", "whole")
    torch.testing.assert_close(
        *(
            load_file(next(Path(f, "transformer").glob("*.safetensors")))
            for f in ("whole", "run/model")
        )
    )
    policy = etude.load("run")
    both = policy.predict([PROMPT, "blue plus"])
    assert both.shape == (2, 8, 16, 3) and np.abs(both[0] - 1.0 * policy.predict(PROMPT)).max() <= 1
    assert not np.array_equal(policy.predict(PROMPT, deterministic=False), both[0])
    with pytest.raises(InputError, match="Give a prompt as text"):
        policy.predict({"image": 1})
    capsys.readouterr()
    assert cli("eval", "run", "--trust", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["reward"] == pytest.approx(summary["eval"]["reward"], abs=2e-3)
    next(Path("run/model/vae").glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(InputError, match="differs from its checksum"):
        etude.load("run")


@pytest.mark.parametrize("family", ["sd3", pytest.param("wan", marks=pytest.mark.long)])
def test_fine_tuning_on_files_lowers_the_held_out_loss(tiny, models, family):
    with open("data.jsonl", "w") as file:
        for n in range(6):
            frames = [Image.new("RGB", (40, 30), (250 - 9 * k, 8 * n, 0)) for k in range(5)]
            frames[0].save(f"{n}.gif", save_all=True, append_images=frames[1:])
            print(json.dumps({"text": f"red square {n}", "file_name": f"{n}.gif"}), file=file)
    keys = tiny.SIZES[family] | {"policy.model": models[family], "data.path": "data.jsonl"}
    keys |= {"data.prompt_key": "text", "data.image_keys": "file_name", "data.held_out": 1}
    keys |= {"algorithm.lr": 1e-2, "algorithm.minibatch_size": 4, "train.epochs": 8}
    keys |= {"rollout.text_length": 4, "eval.flow_steps": 2, "eval.samples": 1, "out": "run"}
    summary = etude.train("sft-diffusion", keys).summary
    assert summary["steps"] == 32 and summary["eval"]["loss"] < 0.9 * summary["eval_before"]["loss"]
    assert Path("run/samples.png").exists()
    wrong = {"rollout.frames": 9} if family == "wan" else {"data.image_keys": []}
    with pytest.raises(InputError, match=r"line \d has (5 of the 9 frames|0 images)"):
        etude.train("sft-diffusion", keys | wrong | {"out": "other"})


def test_check_passes_a_sound_recipe_and_finds_a_constant_reward(tiny, models, keys):
    found = etude.check("flow-grpo", tiny.settings(models["wan"], "wan"))
    assert {f.name for f in found if f.status == "ok"} == {"rewards", "ratio", "gradients"}
    found = etude.check("nft", keys, reward=lambda pixels, row: 1.0)
    assert [f.name for f in found if f.status == "problem"] == ["rewards"]


def test_a_failed_reward_is_left_out_until_there_are_too_many(keys):
    calls = []

    def flaky(pixels, row):
        calls.append(1)
        return 1 / (len(calls) % 6) + pixels.mean()

    keys |= {"eval.episodes": 0, "train.iterations": 1}
    etude.train("flow-grpo", keys, reward=flaky)
    assert metrics()[0]["failed"] == 1 and metrics()[0]["grad_norm"] > 0
    with pytest.raises(EtudeError, match=r"shapes, prompt \d+ and its image.*ZeroDivisionError"):
        etude.train("flow-grpo", keys | {"reward.max_failures": 0, "out": "other"}, reward=flaky)


def test_one_of_two_transformers_can_be_frozen(tiny, models):
    keys = {"policy.freeze": ["transformer_2"], "backend.micro_batch_size": 1, "eval.episodes": 0}
    etude.train("flow-grpo", tiny.settings(models["wan"], "wan") | keys | {"train.iterations": 1})
    assert metrics()[0]["grad_norm"] > 0


def test_deep_and_transparent_pictures_are_read_as_they_look():
    def read(image):
        image.save("a.png")
        problem = SimpleNamespace(images=[Path("a.png").read_bytes()])
        return captions.pixels_of(problem, (1, 1)).flatten().tolist()

    assert read(Image.fromarray(np.full((2, 2), 16000, np.uint16))) == [62] * 3
    assert read(Image.new("RGBA", (2, 2), (0, 255, 0, 0))) == [255] * 3


def _with_tensors(part, change):
    def spoil(folder):
        file = next((folder / part).glob("*.safetensors"))
        tensors = {name: x.clone() for name, x in load_file(file).items()}
        change(tensors)
        save_file(tensors, file, {"format": "pt"})

    return spoil


def _in_a_shard(change):
    def spoil(folder):
        file = next((folder / "transformer").glob("*.safetensors"))
        index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(file), "part.safetensors")}
        file.rename(file.with_name("part.safetensors"))
        Path(f"{file}.index.json").write_text(json.dumps(index))
        _with_tensors("transformer", change)(folder)

    return spoil


def _without_words(folder):
    shutil.rmtree(folder / "tokenizer")
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "CLIPTokenizer"}')


def _with_json(name, **changes):
    def spoil(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return spoil


SPOILT = {
    "transformer.* lacks proj_out.bias": _with_tensors(
        "transformer", lambda tensors: tensors.pop("proj_out.bias")
    ),
    "vae.* has no place for stray": _with_tensors("vae", lambda t: t.update(stray=torch.ones(1))),
    "another shape for proj_out.bias": _with_tensors(
        "transformer", lambda tensors: tensors.update({"proj_out.bias": torch.ones(1)})
    ),
    "text_encoder_2.* lacks text_projection.weight": _with_tensors(
        "text_encoder_2", lambda tensors: tensors.pop("text_projection.weight")
    ),
    "lacks proj_out.weight": _in_a_shard(lambda tensors: tensors.pop("proj_out.weight")),
    "transformer.* has no place for stray": _in_a_shard(lambda t: t.update(stray=torch.ones(1))),
    "has no vocabulary": _without_words,
    "is a FluxPipeline": _with_json("model_index.json", _class_name="FluxPipeline"),
    "is own.Net.*never run": _with_json("model_index.json", transformer=["own", "Net"]),
    "holds a WanTransformer3DModel": _with_json(
        "transformer/config.json", _class_name="WanTransformer3DModel"
    ),
    "holds a DDIMScheduler": _with_json(
        "scheduler/scheduler_config.json", _class_name="DDIMScheduler"
    ),
}


@pytest.mark.parametrize("message", SPOILT)
def test_a_pipeline_that_does_not_fit_is_refused_by_name(keys, message):
    folder = Path(shutil.copytree(keys["policy.model"], "spoilt"))
    (folder / "transformer/own.py").write_text("open('ran', 'w')")
    SPOILT[message](folder)
    with pytest.raises(InputError, match=message):
        etude.train("flow-grpo", keys | {"policy.model": "spoilt"})
    assert not Path("run").exists() and not Path("ran").exists()


def test_code_that_a_text_encoder_or_a_tokenizer_names_does_not_run(keys):
    folder = Path(shutil.copytree(keys["policy.model"], "model"))
    for part in ("text_encoder", "tokenizer"):
        (folder / part / "own.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w')")
    names = {"AutoConfig": "own.C", "AutoModel": "own.M", "AutoTokenizer": ["own.T", "own.T"]}
    _with_json("text_encoder/config.json", auto_map=names)(folder)
    _with_json("tokenizer/tokenizer_config.json", auto_map=names)(folder)
    assert etude.load("model").family.title == "SD3" and not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward.name": "none"}, "learns from a reward"),
        ({"reward.name": "exact"}, "no reward for pictures has that name"),
        ({"reward.name": "clip"}, "needs a model"),
        ({"reward.name": "os:getcwd"}, r"f\(pixels, row\)"),
        ({"rollout.guidance": 2.0, "rollout.guidance_2": 3.0}, "for a second transformer"),
        ({"algorithm.trained_steps": 5}, "more than rollout.flow_steps"),
        ({"rollout.height": 6}, "multiples of 4"),
        ({"data.task": None}, "no prompts"),
        ({"policy.model": None}, "policy.model is not set"),
        ({"policy.model": "./nowhere"}, "no model folder"),
    ],
)
def test_bad_keys_are_named(keys, changes, message):
    with pytest.raises(InputError, match=message):
        etude.train("flow-grpo", keys | changes)


@pytest.mark.long
def test_a_changed_text_encoder_is_noticed_on_resume(keys):
    keys |= {"policy.model": shutil.copytree(keys["policy.model"], "model"), "eval.episodes": 0}
    etude.train("nft", keys, callbacks=stop_after(1))
    _with_tensors("text_encoder", lambda t: t["text_projection.weight"].mul_(2))(Path("model"))
    with pytest.raises(InputError, match="the pipeline's text_encoder"):
        etude.train("nft", keys)


@pytest.mark.long
def test_flow_grpo_learns_from_stale_samples(keys):
    keys |= {"train.max_staleness": 1, "train.iterations": 3, "eval.episodes": 0}
    etude.train("flow-grpo", keys)
    lines = metrics()
    assert all(line["grad_norm"] > 0 for line in lines)
    assert all(("over_cap" in line) == (line["max_staleness"] > 0) for line in lines)


@pytest.mark.parametrize("trail", [0.0, 0.5])
def test_nft_compares_with_the_weights_that_sampled(keys, trail):
    keys |= {"algorithm.trail": trail, "algorithm.trail_ramp": 0.5, "eval.episodes": 0}
    etude.train("nft", keys | {"algorithm.minibatch_size": None})
    first, second = metrics()
    assert first["drift"] < 1e-10 and second["kl"] > 1e-7
    assert (second["drift"] > 1e-8) == (trail > 0)


@pytest.mark.long
def test_bfloat16_files_train_in_mixed_precision_with_recomputed_blocks(tiny):
    keys = tiny.settings(tiny.saved(tiny.sd3().to(torch.bfloat16), "half"), "sd3")
    keys |= {"backend.precision": "bf16", "backend.activation_checkpointing": True}
    keys |= {"backend.micro_batch_size": 4, "eval.every": 1, "eval.temperature": 1}
    etude.train("flow-grpo", keys | {"policy.lora": 0, "algorithm.lr": 1e-4})
    assert metrics()[0]["grad_norm"] > 0 and Path("run/best/model_index.json").exists()
    assert {x.dtype for x in tiny.trained_weights("run")["transformer"].values()} == {torch.float32}


def test_the_tiny_pipelines_vae_passes_pixels_through():
    from etude.policies.diffusion.tiny import tiny_sd3

    family, pixels = tiny_sd3([]), torch.randint(256, (3, 8, 8, 3), dtype=torch.uint8)
    with torch.no_grad():
        assert torch.equal(family.decode(family.encode(pixels)), pixels)


@pytest.mark.long
def test_the_shipped_stages_and_the_page_run():
    from test_docs import run_page

    keys = {"stages.pretrain.train.steps": 2048, "stages.rl.train.iterations": 1}
    stages = etude.train("nft-shapes", keys | {"eval.samples": 1, "out": "run"}).summary["stages"]
    assert stages["pretrain"]["eval"]["loss"] < stages["pretrain"]["eval_before"]["loss"]
    assert stages["rl"]["eval_before"]["reward"] == stages["pretrain"]["eval"]["reward"]
    assert etude.load("run").predict(PROMPT).shape == (8, 8, 3)
    assert "(8, 8, 3)" in run_page("docs/generation.md")
