import numpy as np

import etude


def answer(model, obs):
    """Return what a model makes of an observation, both as JSON holds them."""
    if isinstance(obs, dict) and "images" in obs:
        obs = obs | {"images": {name: np.uint8(x) for name, x in obs["images"].items()}}
    found = etude.load(model).predict(obs)
    if isinstance(found, str):
        return found
    values = np.ravel(found)
    return values[:: -(-len(values) // 32)].tolist()
