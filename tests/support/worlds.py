"""Episodes for a world model to learn from, and a tiny Wan in its makers' layout."""

import numpy as np
import torch


class Wanderer:
    """Drifts either way, so that some episodes fail and some run out of time."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def reset(self):
        self.drift = self.rng.uniform(-0.8, 0.8)

    def __call__(self, obs, proposed, advice):
        return np.clip(self.rng.normal([self.drift, 0], 0.4), -1, 1).astype(np.float32)


def save_wan(folder, **changes):
    import diffusers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 1}
    sizes |= {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16}
    diffusers.WanTransformer3DModel(**sizes | changes).save_pretrained(folder / "transformer")
    diffusers.AutoencoderKLWan(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 1, 1],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        latents_mean=[0.1, -0.2, 0.0, 0.3],
        latents_std=[0.5, 1.0, 2.0, 1.0],
        scale_factor_spatial=4,
    ).save_pretrained(folder / "vae")
    return folder
