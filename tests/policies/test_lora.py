from pathlib import Path

import peft
import pytest
import torch
import transformers
from support.language import naive_logprobs, tiny_model, tiny_policy
from support.runs import backend_for

from etude.algorithms.token_ppo import TokenPPO
from etude.policies.critic import TokenCritic
from etude.policies.passage import shared_prompts

PROMPT, COMPLETION = [5, 6, 7], [3, 4, 9]
OBS = {"prompts": shared_prompts([PROMPT], [()]), "prompt": torch.tensor([0])}
OBS["length"] = torch.tensor([3])


def scored(policy, name="logprob"):
    return policy.evaluate(OBS, torch.tensor([COMPLETION]))[name][0]


def disturb(module):
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.2)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "deepseek_v3"])
def test_the_reference_the_merged_model_and_pefts_own_agree(architecture):
    policy = tiny_policy(architecture)
    policy.add_lora(2, alpha=6)
    reference = policy.reference()
    disturb(policy)
    base = naive_logprobs(tiny_model(architecture).eval(), PROMPT, COMPLETION)
    torch.testing.assert_close(scored(reference), base)
    assert not torch.allclose(scored(policy), base, atol=1e-2)
    own = set(reference.parameters()) - set(policy.parameters())
    assert len(own) == sum(p.requires_grad for p in policy.parameters())

    policy.save(Path("merged")), policy.save_base(Path("base")), policy.save_adapter(Path("lora"))
    opened = transformers.AutoModelForCausalLM.from_pretrained
    for model in (opened("merged"), peft.PeftModel.from_pretrained(opened("base"), "lora")):
        found = naive_logprobs(model.eval(), PROMPT, COMPLETION)
        torch.testing.assert_close(found, scored(policy), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mamba"])
def test_a_critic_values_what_comes_before_each_token(architecture):
    critic = TokenCritic(tiny_policy(architecture))
    disturb(critic.head)
    body = tiny_model(architecture).eval().base_model
    states = body(torch.tensor([PROMPT + COMPLETION])).last_hidden_state[0, 2:-1]
    torch.testing.assert_close(scored(critic, "value"), critic.head(states)[:, 0])


def test_activation_checkpointing_reaches_the_critic():
    backend = backend_for(TokenPPO(TokenPPO.Config()), tiny_policy(), activation_checkpointing=True)
    critic, calls = backend.models["critic"], []
    critic.blocks()[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    scored(critic, "value").sum().backward()
    assert len(calls) == 2
