"""The advantage as a line of the instruction, which every network can read."""

import torch

from etude.core.embodiment import Observation, pack_texts, unpack_texts

POSITIVE = "\nAdvantage: positive"


def conditioned(obs: Observation) -> Observation:
    """Add the line to the rows that `obs["positive"]` marks, or else to all."""
    texts, index = unpack_texts(obs["instruction"].cpu().numpy())
    both = pack_texts([*texts, *(text + POSITIVE for text in texts)])
    positive = obs["positive"].cpu().numpy() if "positive" in obs else True
    instruction = torch.from_numpy(both[index + len(texts) * positive])
    obs = {name: part for name, part in obs.items() if name != "features"}  # they lack the line
    return obs | {"instruction": instruction.to(obs["instruction"].device)}
