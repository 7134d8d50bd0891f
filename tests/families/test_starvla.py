"""StarVLA against starVLA/starVLA, which must be on PYTHONPATH."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from families import checks
from families.openvla_cases import (
    ONE_EYE,
    TWO_EYES,
    WORDS,
    acted,
    holds_up_as_on_a_cluster,
    observe,
    opened,
    rows,
    statistics,
    through_every_stage,
)
from omegaconf import OmegaConf

import etude
from etude.core.rng import Rng
from etude.policies.embodied.families.starvla.files import upstream

pytestmark = pytest.mark.families
NAME, HORIZON = "starvla", 4
SPECIAL = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "🔍"]
TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %} out"
)
CASES = [
    ("QwenOFT", "Qwen2.5-VL", False),
    ("QwenOFT", "Qwen3-VL", True),
    ("QwenGR00T", "Qwen2.5-VL", True),
    ("QwenGR00T", "Qwen3-VL", False),
    ("QwenPI", "Qwen2.5-VL", True),
    ("QwenPI_v3", "Qwen3-VL", True),
]


def save_base(folder, qwen3):
    """Qwen3-VL ties its embeddings, as the small published ones do."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<unk>", *SPECIAL, *WORDS.split(), *map(str, range(256))]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.Qwen2TokenizerFast(
        tokenizer_object=inner,
        **dict.fromkeys(("pad_token", "eos_token"), "<pad>"),
        unk_token="<unk>",
        additional_special_tokens=SPECIAL,
    )
    tokenizer.save_vocabulary = lambda *_, **__: ()
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(words)}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    text |= {"initializer_range": 0.2, "tie_word_embeddings": qwen3}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
    tower |= {"out_hidden_size": 32, "patch_size": 14}
    if qwen3:
        tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    else:
        tower |= {"fullatt_block_indexes": [1], "window_size": 56}
    names = ("image", "video", "vision_start", "vision_end")
    config = transformers.AutoConfig.for_model(
        "qwen3_vl" if qwen3 else "qwen2_5_vl",
        text_config=text,
        vision_config=tower,
        tie_word_embeddings=qwen3,
        **{f"{name}_token_id": 2 + index for index, name in enumerate(names)},
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    prefix = "Qwen3VL" if qwen3 else "Qwen2VL"
    getattr(transformers, "Qwen3VLProcessor" if qwen3 else "Qwen2_5_VLProcessor")(
        image_processor=transformers.Qwen2VLImageProcessor(min_pixels=784, max_pixels=12544),
        tokenizer=tokenizer,
        video_processor=getattr(transformers, f"{prefix}VideoProcessor")(),
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def save_run(folder, framework, base, state):
    """Write what upstream's trainer does. The earlier checkpoint sorts last as text."""
    torch.manual_seed(0)
    vlm = save_base(folder / base, qwen3=base == "Qwen3-VL")
    small = {"input_embedding_dim": 32, "attention_head_dim": 16, "num_attention_heads": 2}
    upstream("model.modules.action_model.GR00T_ActionHeader").DiTConfig["DiT-tiny"] = small
    head = {"action_dim": 7, "state_dim": 8, "future_action_window_size": HORIZON - 1}
    if framework != "QwenOFT":
        expert = {"num_layers": 2, "attention_head_dim": 16}
        expert |= {"action_dit_hidden_dim": 48} if framework == "QwenPI_v3" else {}
        head |= {"num_inference_timesteps": 5, "num_target_vision_tokens": 3, "hidden_size": 64}
        head |= {"diffusion_model_cfg": expert, "action_model_type": "DiT-tiny", "max_seq_len": 8}
    data = {"data_mix": "libero_goal", "include_state": state, "obs_image_size": [84, 56]}
    settings = {
        "framework": {"name": framework, "qwenvl": {"base_vlm": str(vlm)}, "action_model": head},
        "datasets": {"vla_data": data | {"CoT_prompt": "Your task is {instruction} ."}},
        "trainer": {"pretrained_checkpoint": None},
    }
    (run := folder / "run").joinpath("checkpoints").mkdir(parents=True)
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    (run / "dataset_statistics.json").write_text(json.dumps({"franka": statistics("state")}))
    config = upstream("model.framework.share_tools").apply_config_compat(OmegaConf.create(settings))
    code = upstream(f"model.framework.VLM4A.{framework}")
    model = code.FRAMEWORK_REGISTRY[framework](config)
    torch.save({}, run / "checkpoints" / "steps_900_pytorch_model.pt")
    torch.save(model.state_dict(), run / "checkpoints" / "steps_1000_pytorch_model.pt")
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    made = {}

    def run(*case):
        if case not in made:
            made[case] = save_run(tmp_path_factory.mktemp("starvla"), *case)
        return made[case]

    return run


def upstreams(file):
    """Its registry would import every framework, each with packages of its own."""
    code = upstream("model.framework.base_framework")
    with mock.patch.object(code, "_FRAMEWORKS_IMPORTED", True):
        return code.baseframework.from_pretrained(str(file)).float().eval()


def upstream_chunks(model, observations, noise, state):
    """Unnormalise as the data config of LIBERO does: by the extremes, but for the gripper."""
    examples = [
        {"image": images, "lang": text} | ({"state": values[None]} if state else {})
        for images, values, text in observations
    ]
    with mock.patch("torch.randn", return_value=noise):
        chunks = model.predict_action(examples)["normalized_actions"]
    low, high = (np.array(model.norm_stats["franka"]["action"][k][:6]) for k in ("min", "max"))
    return np.concatenate([(chunks[..., :6] + 1) / 2 * (high - low) + low, chunks[..., 6:]], 2)


def for_libero(chunks):
    return np.concatenate([chunks[..., :6], 1.0 - 2.0 * (chunks[..., 6:] > 0.5)], 2)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_acts_as_upstream_does(runs, case):
    folder, obs, flows = runs(*case), observe(TWO_EYES), case[0] != "QwenOFT"
    noise = Rng(torch.arange(3)).normal(1, HORIZON, 7)[:, 0]
    model = upstreams(folder / "checkpoints" / "steps_1000_pytorch_model.pt")
    theirs = upstream_chunks(model, rows(obs), noise, case[2])
    assert np.abs(theirs[0] - theirs[1]).max() > 0.01
    for gripper, expected in (("as_is", theirs), ("low_opens", for_libero(theirs))):
        policy = opened(NAME, folder, TWO_EYES, gripper=gripper, noise_level=0, chunk=3)
        with torch.no_grad():
            ours = policy.act(obs, None, Rng(torch.arange(3)) if flows else None)[0]["chunk"]
        np.testing.assert_allclose(ours, expected[:, :3], atol=1e-4)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        (CASES[0], {}),
        (CASES[1], {"lora": 2}),
        (CASES[2], {"freeze": ["backbone"]}),
        (CASES[4], {"lora": 2}),
        (CASES[5], {}),
    ],
    ids=str,
)
def test_it_learns(runs, case, keys):
    policy, obs = opened(NAME, runs(*case), **keys).train(), observe()
    checks.ratio_starts_at_one(policy, obs)
    checks.rl_favours_the_advantaged(policy, obs)
    checks.overfits_one_batch(policy, policy.digest(obs), steps=250 if case[0] == "QwenOFT" else 50)


@pytest.mark.parametrize("case", [CASES[0], CASES[3]], ids=str)
def test_it_holds_up_as_on_a_cluster(runs, case):
    holds_up_as_on_a_cluster(NAME, runs(*case))


def test_features_have_one_shape_whatever_the_prompt(runs):
    policy, obs = opened(NAME, runs(*CASES[3]), freeze=["backbone"]), observe()
    one = {"images": {"front": obs["images"]["front"][1:2]}}
    one |= {key: obs[key][1:2] for key in ("state", "instruction")}
    alone, together = (policy.digest(each)["features"] for each in (one, obs))
    torch.testing.assert_close(alone, {k: x[1:2] for k, x in together.items()}, atol=1e-4, rtol=0)
    with pytest.raises(etude.InputError, match=r"Raise policy\.prompt_tokens"):
        acted(opened(NAME, runs(*CASES[3]), prompt_tokens=5), obs)


def test_what_does_not_fit_is_refused_by_name(runs):
    folder = Path(shutil.copytree(runs(*CASES[0]), "copy"))
    with pytest.raises(etude.InputError, match="size 4, and this model has action_dim=7"):
        opened(NAME, folder, replace(ONE_EYE, action_size=4), published=False)
    with pytest.raises(etude.InputError, match="predicts 4 actions"):
        opened(NAME, folder, chunk=5)
    with pytest.raises(etude.InputError, match=r"Set policy\.base_vlm"):
        opened(NAME, folder, base_vlm="./playground/Pretrained_models/Qwen3-VL-4B-Instruct")
    tensors = torch.load(file := folder / "checkpoints" / "steps_1000_pytorch_model.pt")
    tensors["value_head.bias"] = tensors.pop("action_model.model.fc2.bias")
    torch.save(tensors, file)
    with pytest.raises(etude.InputError, match=r"lacks action_model.*no place for value_head"):
        opened(NAME, folder)


def test_the_base_model_gives_neither_weights_nor_code(runs):
    folder = runs(*CASES[0])
    ignored = shutil.ignore_patterns("*.safetensors")
    base = Path(shutil.copytree(folder.parent / CASES[0][1], "base", ignore=ignored))
    (base / "own.py").write_text("raise SystemExit('the code of a checkpoint ran')")
    for name in ("config.json", "preprocessor_config.json"):
        classes = {"auto_map": {"AutoConfig": "own.Config", "AutoProcessor": "own.Processor"}}
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | classes))
    chunks = [acted(opened(NAME, folder, base_vlm=vlm), observe()) for vlm in (None, "base")]
    np.testing.assert_array_equal(*chunks)


@pytest.mark.parametrize(
    ("case", "reinforcing"),
    [(CASES[0], {"policy.lora": 2}), (CASES[3], {"policy.freeze": ["backbone"]})],
    ids=str,
)
def test_it_is_fine_tuned_reinforced_and_exported(runs, case, reinforcing):
    """Upstream holds Qwen3-VL in bfloat16, so that one stays as it was."""
    keys = {"policy.gripper": "low_opens"}
    if case[1] == "Qwen3-VL":
        keys |= reinforcing | {"train.iterations": 100}
    obs, chunk = through_every_stage(runs(*case), keys, reinforcing)
    seen = [([obs["images"]["front"]], obs["state"], obs["instruction"])]
    model = upstreams(Path("exported/final_model/model.safetensors"))
    theirs = upstream_chunks(model, seen, torch.zeros(1, HORIZON, 7), state=False)
    np.testing.assert_allclose(chunk, for_libero(theirs)[0].clip(-1, 1), atol=1e-4)
