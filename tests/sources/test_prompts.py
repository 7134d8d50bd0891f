import contextlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from support.language import END, write_rows

import etude
from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.sources.language import posing


@contextlib.contextmanager
def opened(settings, reward=None):
    job = Job(read_recipe("grpo", settings), {"reward": reward})
    with job.running():
        yield job, job.task.build_source(job.recipe.algorithm)


@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.7])
def test_the_trainer_scores_the_sampled_tokens_as_the_engine_did(grpo, temperature):
    settings = {
        "rollout.temperature": temperature,
        "rollout.top_p": 0.95,
        "rollout.max_new_tokens": 30,
    }
    with opened(grpo | settings | {"algorithm.group_size": 24}) as (job, source):
        batch = source.collect(0)
        found = job.policy.evaluate(batch["obs"], batch["action"])["logprob"]
    torch.testing.assert_close(found, batch["logprob"], atol=1e-4, rtol=0)
    # The pad token is the end token: the first one counts, and a cut completion gains none.
    assert job.policy.tokenizer.pad_token_id == END and 0 < batch["terminated"].sum() < 72
    assert torch.equal(
        ((batch["action"] == END) * batch["weight"]).sum(1), batch["terminated"].float()
    )
    assert batch["weight"][batch["truncated"]].all()


def test_training_sees_sampled_tokens_that_the_text_would_not_give_back(grpo):
    with opened(grpo | {"algorithm.group_size": 40}) as (job, source):
        batch = source.collect(0)
    unknown = job.policy.tokenizer.unk_token_id
    row = int((batch["action"] == unknown).any(1).nonzero()[0])
    assert unknown not in job.policy.encode(batch["meta"]["completion"][row])


def test_each_epoch_poses_every_training_prompt_once_and_no_held_out_one(grpo):
    with opened(grpo | {"algorithm.prompts": 17, "algorithm.group_size": 2}) as (job, source):
        asked = [row["prompt"] for _ in range(4) for row in source.collect(0)["meta"]["row"][::2]]
        kept = {p.problem.prompt for split in ("validation", "test") for p in job.task.posed(split)}
    assert len(set(asked[:34])) == 34 and len(kept) == 6 and not kept & set(asked)
    assert sorted(asked[:34]) == sorted(asked[34:]) and asked[:34] != asked[34:]


def test_long_prompts_are_dropped_and_counted_never_cut(grpo, capsys):
    write_rows("sums.jsonl", [{"prompt": "123"}, {"prompt": "1234"}, {"prompt": "12"}])
    settings = grpo | {"data.held_out": 0, "data.max_prompt_tokens": 8}
    with opened(settings) as (job, _):
        assert [len(posed.tokens) for posed in job.task.posed("train")] == [8, 7]
    assert (
        "1 of 3 train prompts are over 8 tokens and are dropped; sums.jsonl, line 2 has 9"
        in capsys.readouterr().err
    )
    with pytest.raises(etude.InputError, match="3 of 3"):
        etude.train("grpo", settings | {"data.max_prompt_tokens": 2})


def test_the_result_opens_in_plain_transformers_and_predicts_the_same(grpo):
    etude.train("grpo", grpo | {"data.system_prompt": "add", "data.template": "sum {prompt}"})
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    messages = [{"role": "system", "content": "add"}, {"role": "user", "content": "sum 1+1?"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    for stored in ("run", "run/checkpoints/00000004"):
        policy = etude.load(stored)
        assert (
            policy.predict("1+1?")
            == policy.predict([{"role": "user", "content": "1+1?"}])
            == expected
        )
        torch.testing.assert_close(policy.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    start = transformers.AutoModelForCausalLM.from_pretrained(grpo["policy.model"])
    assert not torch.equal(start.lm_head.weight, model.lm_head.weight)
    assert "etude" not in Path("run/model/config.json").read_text()


def test_checkpoints_leave_frozen_weights_out(grpo):
    etude.train("grpo", grpo | {"algorithm.kl_coef": 0.1, "policy.freeze": ["lm_head"]})
    models = json.loads(Path("run/checkpoints/00000004/state.json").read_text())["backend"][
        "models"
    ]
    assert list(models) == ["policy"] and "model.lm_head.weight" not in models["policy"]
    whole, rebuilt = (etude.load(p).state_dict() for p in ("run/model", "run/checkpoints/00000004"))
    torch.testing.assert_close(whole, rebuilt, rtol=0, atol=0)


@pytest.mark.parametrize("reward", ["exact", "math", "task"])
def test_a_reasoning_gym_task_trains_with_each_built_in_reward(grpo, reward):
    task = {"data.task": "chain_sum", "data.size": 30, "data.kwargs.max_terms": 2}
    summary = etude.train(
        "grpo", grpo | task | {"reward.name": reward, "train.iterations": 1}
    ).summary
    assert summary["eval"]["episodes"] == 3 and "success_ci" in summary["eval"]


def test_a_large_file_is_tokenised_as_it_is_drawn_and_its_long_prompts_are_counted(
    grpo, monkeypatch
):
    monkeypatch.setattr(posing, "_MEASURED", 10)
    keys = {"data.held_out": 0, "data.max_prompt_tokens": 9, "algorithm.prompts": 40}
    with opened(grpo | keys | {"algorithm.group_size": 2}) as (_, source):
        batch = source.collect(0)
        assert source.metrics()["dropped"] >= 30 and source.metrics()["dropped"] == 0
    assert batch["obs"]["prompts"]["length"].tolist() == [9] * 40


def starts_with_a_digit(completion, row):
    return {"success": completion[:1].isdigit(), "reward": len(completion)}


def test_groups_that_are_all_right_or_all_wrong_are_refilled_within_a_bound(grpo):
    keys = {"algorithm.name": "dapo", "algorithm.refills": 2, "algorithm.prompts": 12}
    keys |= {"algorithm.group_size": 2}
    with opened(grpo | keys, starts_with_a_digit) as (job, source):
        batch, logged = source.collect(0), source.metrics()
        halves = (job.task.build_source(job.recipe.algorithm, range(n, n + 6)) for n in (0, 6))
        joined = source.join([half.collect(0) for half in halves])
    right = torch.tensor([text[:1].isdigit() for text in batch["meta"]["completion"]]).view(12, 2)
    mixed, attempts = right[:, 0] != right[:, 1], batch["attempts"][::2]
    assert torch.equal(batch["weight"].any(1)[::2], mixed) and set(attempts[~mixed].tolist()) == {3}
    assert set(attempts[mixed].tolist()) == {1, 2, 3} and logged["unfilled"] == (~mixed).sum() / 12
    assert source.steps == source.steps_in(joined) == 2 * attempts.sum()
    assert joined["meta"] == batch["meta"]


def test_a_reward_that_fails_is_masked_and_counted_and_too_many_stop_the_run(grpo):
    def flaky(completion, row):
        return 5 / completion[:1].isalpha() + len(completion)

    keys = grpo | {"algorithm.group_size": 12, "reward.max_failures": 0.9}
    with opened(keys, flaky) as (_, source):
        batch, logged = source.collect(0), source.metrics()
    failed = torch.tensor([not text[:1].isalpha() for text in batch["meta"]["completion"]])
    assert torch.equal(batch["weight"].any(1), ~failed) and logged["failed"] == failed.sum() > 0
    assert logged["reward"] == pytest.approx(float(batch["reward"][~failed].mean()))
    scores = etude.train("grpo", keys | {"eval.temperature": 1, "eval.episodes": 12}, reward=flaky)
    assert scores.summary["eval"]["failed"] > 0 and scores.summary["eval"]["reward_ci"][0] > 5
    with pytest.raises(etude.EtudeError, match=r"(?s)max_failures.*ZeroDivisionError"):
        etude.train("grpo", keys | {"reward.max_failures": 0.1}, reward=flaky, fresh=True)
