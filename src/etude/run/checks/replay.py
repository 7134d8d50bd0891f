"""Checks of an off-policy recipe, on one minibatch from its real buffers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from etude.backends.single import SingleBackend
from etude.core.batch import select
from etude.run.checks import learning
from etude.run.checks.finding import Finding


def examine(task: Any, backend: SingleBackend, loaded: int) -> Iterator[Finding]:
    config = task.recipe.algorithm
    with contextlib.closing(task.layered(task.build_source(config), backend.ranks)) as source:
        source.config = config.model_copy(update={"start_steps": min(config.start_steps, 256)})
        while not (batch := source.collect(0)):
            pass
        buffers = [each for each in (source.replay, source.demos) if each is not None]
    minibatch = select(backend.prepare(batch, 0.0), batch["group"] < config.minibatch_size)
    finding, activations = learning.check_gradients(backend, minibatch)
    yield finding
    yield learning.estimate_memory(
        backend, batch, loaded=loaded, batches=1, activations=activations, generation=0
    )
    size = sum(buffer.capacity * buffer.ledger().row_bytes for buffer in buffers)
    where = config.buffer_folder or "memory"
    yield Finding("replay", "note", f"Full buffers take {size / 1e9:.2f} GB more, in {where}.")
