"""One rank's part of one model, which an algorithm calls as it would the whole."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from etude.backends.megatron import cpu, network
from etude.backends.megatron.attention import Reading
from etude.backends.megatron.settings import Blueprint
from etude.backends.megatron.weights import Weights
from etude.backends.single import recompute
from etude.core.batch import Batch, to_device
from etude.core.errors import InputError
from etude.core.interfaces import Outputs
from etude.core.ranks import Ranks
from etude.policies.packing import Tree
from etude.policies.passage import Passage
from etude.policies.vision import Album

ONE_PASS = (
    "With backend.pipeline_parallel above 1, an update's forward must call evaluate() once, on the "
    "model that it trains. Score other models with ctx.score in prepare, or use tensor_parallel."
)


class Stage:
    def __init__(self, plan: Blueprint, device: torch.device) -> None:
        self.plan, self.device = plan, device
        with cpu.running_on(device):
            self.network = network.build(plan, device)
        self.weights = Weights(plan, self.network, device)
        self.stages = Ranks.of(parallel_state.get_pipeline_model_parallel_group())
        self._rotary = copy.deepcopy(plan.decoder.rotary_emb).to(device)
        self._expected = False  # whether the pipeline is waiting for a pass of this model
        self._handed: Tensor
        if plan.layout.activation_checkpointing:
            for layer in self.network.decoder.layers:
                recompute(layer)

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        """Give what the model would. Only the last stage knows that, and the others give zeros."""
        if self.stages.size > 1 and not self._expected:
            raise InputError(ONE_PASS)
        self._expected, passage = False, Passage(obs, action)
        with cpu.running_on(self.device):
            return self._outputs(passage, action)

    def zeros(self, action: Tensor) -> Outputs:
        names = ("value",) if self.plan.values else ("logprob", "entropy")
        return {name: torch.zeros(action.shape, device=self.device) for name in names}

    def _outputs(self, passage: Passage, action: Tensor) -> Outputs:
        states, tree = self._states(passage)
        if not self.network.post_process:
            self._handed = states.float()
            return self.zeros(action)
        states, places = states[:, 0], passage.places(tree.paths)
        if self.plan.values:
            return {"value": passage.spread(self.network.output_layer(states)[places, 0].float())}
        return self.plan.body.scores(passage, states, places, self.logits)

    def logits(self, states: Tensor) -> Tensor:
        tied = self.network.shared_embedding_or_output_weight() if self.plan.tied else None
        logits, _ = self.network.output_layer(states, tied, runtime_gather_output=True)
        return logits[:, : self.plan.vocabulary]

    def _states(self, passage: Passage) -> tuple[Tensor, Tree]:
        """Return [tokens, 1, width] from this stage's last layer."""
        plan = self.plan
        tree, album = plan.body.tree(passage.sequences, passage.starts, passage.images, self.device)
        positions = tree.positions[None]
        if album:
            positions = positions.new_zeros(3, *positions.shape)
            for path, tokens in zip(tree.paths, album.sequences, strict=True):
                positions[:, 0, path] = album.positions(tokens).to(self.device)
        cos, sin = (x[0, :, None] for x in self._rotary(positions.float(), positions))
        scale = plan.decoder.layers[0].self_attn.scaling
        reading = Reading(tree, cos, sin, scale, plan.latent and plan.config.rope_interleave)
        embedded = self._embedded(tree, album)[:, None] if self.network.pre_process else None
        return self.network.decoder(embedded, reading), tree

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded = self.network.embedding.word_embeddings(tokens)
        # `transformers` takes no gradient for the pad token, which may also end a chat's turns.
        pad = self.plan.decoder.embed_tokens.padding_idx
        return (
            embedded if pad is None else embedded.where(tokens[:, None] != pad, embedded.detach())
        )

    def _embedded(self, tree: Tree, album: Album | None) -> Tensor:
        if album is None:
            return self._embed(tree.tokens)
        body = copy.copy(self.plan.body.model.base_model)
        body._modules = {"visual": self.network.visual}
        body.get_input_embeddings = lambda: self._embed
        return album.inputs(body, tree)["inputs_embeds"][0]

    def run(
        self,
        parts: list[Batch],
        forward: Callable[[Batch], Outputs],
        terms: Callable[[Outputs, Batch], Outputs] | None = None,
    ) -> list[Outputs]:
        """Take micro-batches through Megatron's schedule, and return their results on every stage.

        Args:
            terms: Gives the results from the outputs, with a `loss` to take the gradient of.
        """

        def step(remaining: Iterator[Batch], _: Any) -> tuple[Tensor, Any]:
            part, self._expected = next(remaining), True
            outputs = forward(part)
            if not self.network.post_process:
                return self._handed, None
            results = terms(outputs, part) if terms else outputs
            kept = {name: value.detach() for name, value in results.items()}
            return results.get("loss", torch.zeros(())), lambda loss: (loss, 0, kept)

        if not parts:
            return []
        with cpu.running_on(self.device):
            results = get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=iter(parts),
                model=self.network,
                num_microbatches=len(parts),
                seq_length=1,  # the stages tell each other the true shapes
                micro_batch_size=1,
                forward_only=terms is None,
            )
        self.network.set_input_tensor(None)
        last = self.stages.gather(results if self.network.post_process else None)[-1]
        return [to_device(each, self.device) for each in last]
