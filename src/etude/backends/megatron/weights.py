"""Moves values between Megatron's ranks and the form of `transformers`, a tensor at a time."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from etude.backends.megatron.rules import Rule
from etude.backends.megatron.settings import Blueprint
from etude.core import shards, store
from etude.core.ranks import Ranks

# Transformer Engine keeps a norm's weight in the layer after it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "linear_q_up_proj.layer_norm_": "q_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_layernorm.",
}


@dataclass(frozen=True)
class Link:
    """Where this rank keeps some rows of a tensor.

    Attributes:
        held: One of Megatron's tensors, or one for each expert.
        ranks: Those that split it with this one.
        copies: Those that hold what this one holds.
    """

    rule: Rule
    rows: range
    held: list[Tensor]
    ranks: Ranks
    copies: Ranks

    @property
    def stacked(self) -> bool:
        return "#" in self.rule.megatron


def _held(network: Any, first_expert: int) -> dict[str, Tensor]:
    """Return a rank's tensors by the names that they would have if it were the only one."""
    layers, held = network.decoder.layers, {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        if tensor is not None and not name.endswith("_extra_state"):
            for fused, plain in _FUSED_NORMS.items():
                name = name.replace(fused, plain)
            name = re.sub(
                r"(?<=^decoder\.layers\.)\d+",
                lambda n: str(layers[int(n[0])].layer_number - 1),
                name,
            )
            name = re.sub(r"(?<=local_experts\.)\d+", lambda n: str(first_expert + int(n[0])), name)
            held[name] = tensor
    return held


class Weights:
    """Takes the values of a blueprint's module into `network`, and leaves it their shapes."""

    def __init__(self, plan: Blueprint, network: Any, device: torch.device) -> None:
        self.module, self.device, self._heads = plan.module, device, plan.heads
        tensors = plan.tensors()
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._turns = {name: turn for turn, name in enumerate(tensors)}
        self._links: dict[str, list[Link]] = defaultdict(list)
        self._owned: dict[str, Link] = {}
        self._link(plan, network)
        self.load({name: x.detach() for name, x in tensors.items() if not x.is_meta})
        self._hollow()

    def _link(self, plan: Blueprint, network: Any) -> None:
        count = plan.experts // plan.layout.expert_parallel
        first = count * parallel_state.get_expert_model_parallel_rank()
        experts, held = range(first, first + count), _held(network, first)
        splitting = Ranks.of(parallel_state.get_tensor_model_parallel_group())
        names: dict[int, str] = {}
        unfilled = set(held)
        for name, tensor in plan.tensors().items():
            rule, usual_name = plan.rules[name], names.setdefault(id(tensor), name)
            if stacked := "#" in rule.megatron:
                rows, copies = experts, parallel_state.get_expert_data_parallel_group()
            else:
                rows, copies = range(len(tensor)), parallel_state.get_data_parallel_group()
            keys = [rule.megatron.replace("#", str(n)) for n in (experts if stacked else [0])]
            if keys[0] not in held:  # another stage has it
                continue
            unfilled -= set(keys)
            # Transformer Engine keeps some whole that the plain layers split.
            split = rule.axis is not None and (
                rule.part != "all" or stacked or held[keys[0]].shape != tensor.shape
            )
            for key in keys:
                held[key].requires_grad_(tensor.requires_grad)
                held[key].tensor_model_parallel = split  # type: ignore[attr-defined]
            ranks = splitting if split else Ranks()
            link = Link(rule, rows, [held[key] for key in keys], ranks, Ranks.of(copies))
            self._links[usual_name].append(link)
            if name == usual_name:  # and not the last stage's copy of tied embeddings
                self._owned[name] = link
        if unfilled:
            raise RuntimeError(f"No rule gives values to Megatron's {sorted(unfilled)}.")

    def _hollow(self) -> None:
        empty: dict[int, nn.Parameter] = {}
        for name, parameter in list(self.module.named_parameters(remove_duplicate=False)):
            if id(parameter) not in empty:
                shape = torch.empty(parameter.shape, device="meta")
                empty[id(parameter)] = stand_in = shards.Elsewhere(shape, parameter.requires_grad)
                stand_in.fetch = functools.partial(self.whole, name)
            table, key = store.slot(self.module, name)
            table[key] = empty[id(parameter)]

    @torch.no_grad()
    def load(
        self,
        stored: Mapping[str, Tensor | shards.Pieces],
        editing: Callable[[Tensor], AbstractContextManager[Tensor]] = nullcontext,
    ) -> None:
        """Take this rank's share of whole tensors.

        Args:
            editing: Gives what is to be filled for a parameter, if that is not the parameter.
        """
        for name, given in stored.items():
            for link in self._links.get(name, ()):
                rows = shards.stored_rows(given, link.rows)
                for held, whole in zip(link.held, rows if link.stacked else [rows], strict=True):
                    share = link.rule.cut(whole, link.ranks.rank, link.ranks.size)
                    with editing(held) as target:
                        place = link.rule.within(target.detach(), self._heads)
                        place.copy_(share.reshape(place.shape))

    def shares(
        self, names: Iterable[str], read: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors on the host, with each row on just one rank. Every rank must ask.

        Args:
            read: Gives what is wanted of a parameter, if that is not its values.
        """
        return ((name, self._share(name, read)) for name in names)

    def _share(self, name: str, read: Callable[[Tensor], Tensor]) -> shards.Share:
        shape, link = self._shapes[name], self._owned.get(name)
        if link is None:
            return shards.Share.of(shape)
        # The ranks that could write it take turns, so each has about as much to write.
        turn, copy = divmod(self._turns[name], link.copies.size)
        splitting = parallel_state.get_tensor_model_parallel_group()
        wholes = []
        for held in link.held:
            share = link.rule.within(read(held), self._heads).flatten(0, 1).contiguous()
            if copy == link.copies.rank:
                shares = [share]
                if link.ranks.size > 1:
                    shares = [torch.empty_like(share) for _ in range(link.ranks.size)]
                    dist.all_gather(shares, share, link.ranks.group)
                if turn % splitting.size() == splitting.rank():
                    wholes.append(link.rule.join(shares, shape[link.stacked]).cpu())
        if not wholes:
            return shards.Share.of(shape)
        rows = torch.stack(wholes) if link.stacked else wholes[0]
        return shards.Share.of(shape, link.rows.start, rows)

    def whole(self, name: str) -> Tensor:
        """Return a tensor on every rank."""
        share, whole = self._share(name, Tensor.detach), torch.zeros(self._shapes[name])
        shards.write_rows(whole, share.start, share.rows)
        dist.all_reduce(whole.view(torch.int32))  # as integers, so that even -0.0 stays
        return whole
