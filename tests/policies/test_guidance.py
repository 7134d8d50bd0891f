"""A guided policy, against one without guidance that is given the condition as text."""

import pytest
import torch
from torch.testing import assert_close

from etude.core.embodiment import Embodiment, Normalization, pack_texts
from etude.core.rng import Rng
from etude.policies.embodied.building import build
from etude.policies.embodied.families.pi0.network import Pi0, Pi05
from etude.policies.embodied.network import Origin
from etude.policies.embodied.vla import Vla

ROBOT, KEYS = Embodiment({"front": [32, 32]}, state_size=3, action_size=3), torch.arange(2)
TEXTS, LINE = ["lift it", "put the red block down"], "\nAdvantage: positive"


def observe(*told):
    draws = torch.Generator().manual_seed(0)
    texts = [text + LINE * (row in told) for row, text in enumerate(TEXTS)]
    return {
        "images": {"front": torch.randint(256, (2, 32, 32, 3), generator=draws).byte()},
        "state": torch.rand(2, 3, generator=draws),
        "instruction": torch.from_numpy(pack_texts(texts)),
    }


@pytest.fixture(
    scope="module",
    params=[Vla, *(pytest.param(kind, marks=pytest.mark.extras) for kind in (Pi0, Pi05))],
)
def policy(request, tmp_path_factory):
    network, keys = request.param, {"chunk": 4, "noise_level": 0, "flow_steps": 1}
    if network is not Vla:
        from support.vla_models import save_tiny_pi0

        keys["model"] = str(save_tiny_pi0(tmp_path_factory.mktemp("pi"), network.kind))

    def built(**own):
        torch.manual_seed(0)
        config = network.Config(**keys | own)
        return build(network, config, ROBOT, Normalization.from_bounds(ROBOT), Origin()).eval()

    return built


@pytest.mark.parametrize("weight", [0, 1, 2.5])
@torch.no_grad()
def test_guidance_extends_the_line_between_the_two_velocities(policy, weight):
    """With one denoising step, a chunk is the noise less the velocity."""
    plain, guided = policy(), policy(guidance=weight, freeze=["backbone"])
    without, told = (plain.act(o, None, Rng(KEYS))[0]["chunk"] for o in (observe(), observe(0, 1)))
    assert (told - without).abs().max() > 1e-4
    for obs in (observe(), guided.digest(observe())):
        found = guided.act(obs, None, Rng(KEYS))[0]["chunk"]
        assert_close(found, without + weight * (told - without))


@torch.no_grad()
def test_only_the_marked_rows_are_learned_with_the_condition_and_none_with_guidance(policy):
    plain, guided = policy(), policy(guidance=3, freeze=["backbone"])
    actions = torch.linspace(-1, 1, 6 * plain.horizon).view(2, -1, 3)
    for obs in (observe(), guided.digest(observe())):
        found = guided.imitate(obs | {"positive": torch.tensor([False, True])}, actions, KEYS)
        assert_close(found, plain.imitate(observe(1), actions, KEYS))
        unmarked = guided.imitate(obs, actions, KEYS)
        assert_close(unmarked, plain.imitate(observe(0, 1), actions, KEYS))


@torch.no_grad()
def test_without_guidance_unmarked_rows_are_learned_as_they_are_acted_on(policy):
    plain = policy()
    actions = torch.linspace(-1, 1, 6 * plain.horizon).view(2, -1, 3)
    found = policy(guidance=0).imitate(observe(), actions, KEYS)
    assert_close(found, plain.imitate(observe(), actions, KEYS))
