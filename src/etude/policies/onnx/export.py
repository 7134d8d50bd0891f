"""Writes the graph and its description, and checks the graph against the policy."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from etude.core import store
from etude.core.console import warn
from etude.core.errors import EtudeError, InputError, first_line, require
from etude.policies import contract
from etude.policies.control import ControlPolicy
from etude.policies.onnx.graphs import INSTRUCTION_BYTES, ControlGraph, EmbodiedGraph
from etude.policies.recurrent import RecurrentPolicy

FORMAT, OPSET, TOLERANCE = 1, 18, 1e-4
GRAPH, DESCRIPTION = "policy.onnx", "policy.json"
_TEXTS = ("put the red block on the plate", "", "Öffne die große Tür, 2× — 快!")
Arrays = dict[str, np.ndarray]


def export(policy: nn.Module, card: Mapping[str, Any], folder: Path) -> None:
    """Fill an empty folder. `policy` is on the CPU."""
    if not isinstance(policy, contract.Deployable):
        raise InputError("--format onnx is for control and vision policies. Choose the format hf.")
    for package in ("onnx", "onnxscript"):
        require(package, "onnx")
    graph = ControlGraph(policy) if isinstance(policy, ControlPolicy) else EmbodiedGraph(policy)
    inputs, outputs = _example(policy, len(_TEXTS))
    _write(graph.eval(), inputs, list(outputs), folder / GRAPH)
    facts = contract.describe(policy, card)
    facts |= {"opset": OPSET, "inputs": _listed(inputs), "outputs": _listed(outputs)}
    if isinstance(policy, RecurrentPolicy):
        facts["initial_memory"] = policy.initial_states(1)[0].tolist()
    facts["verified_within"] = _verify(policy, folder / GRAPH)
    store.write_manifest(folder / DESCRIPTION, FORMAT, list(folder.iterdir()), **facts)


def _listed(arrays: Arrays) -> dict[str, Any]:
    return {
        name: {"dtype": str(x.dtype), "shape": ["batch", *x.shape[1:]]}
        for name, x in arrays.items()
    }


def _drawn(policy: contract.Deployable, part: contract.Part, rows: int) -> np.ndarray:
    """Return values like those that the policy was trained on, as far as it knows them."""
    rng, space = np.random.default_rng([rows, *part.name.encode()]), part.space
    if not isinstance(space, spaces.Box) or space.is_bounded():
        space.seed(int(rng.integers(2**32)))
        if not isinstance(space, spaces.Box) or np.abs([space.low, space.high]).max() < 1e6:
            return np.array([space.sample() for _ in range(rows)], part.dtype)
    values = rng.normal(size=(rows, *space.shape))
    if not isinstance(policy, ControlPolicy):
        values = values * policy.normalization.state_scale + policy.normalization.state_shift
    return values.clip(space.low, space.high).astype(part.dtype)


def _example(policy: Any, rows: int) -> tuple[Arrays, Arrays]:
    """Return inputs of the graph, and the outputs that the policy has for them."""
    inputs = {part.name: _drawn(policy, part, rows) for part in contract.parts(policy)}
    obs, name = contract.observation(policy, list(inputs.values())), contract.output_name(policy)
    if not isinstance(policy, ControlPolicy):
        texts = [_TEXTS[row % len(_TEXTS)] for row in range(rows)]
        padded = [list(text.encode().ljust(INSTRUCTION_BYTES, b"\0")) for text in texts]
        inputs["instruction"] = np.array(padded, np.uint8)
        return inputs, {name: policy.predict(obs | {"instruction": texts})}
    if not isinstance(policy, RecurrentPolicy):
        return inputs, {name: policy.predict(obs)}
    policy.reset()
    policy.predict(obs)
    inputs["memory"] = np.asarray(policy._remembered)
    action = policy.predict(obs)
    return inputs, {name: action, "next_memory": np.asarray(policy._remembered)}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter speaks of its own workings, which nobody here can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _write(graph: nn.Module, inputs: Arrays, outputs: list[str], path: Path) -> None:
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    batch = torch.export.Dim("batch")
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                graph,
                tensors,
                input_names=list(inputs),
                output_names=outputs,
                opset_version=OPSET,
                dynamic_shapes=(tuple({0: batch} for _ in tensors),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"torch can't write this network as ONNX ({first_line(cause)[:300]}). Keep act() to "
            "tensor operations that don't branch on values, or run it with `etude serve`."
        ) from None
    assert program is not None
    if any(isinstance(given.shape[0], int) for given in program.model.graph.inputs):  # type: ignore[index]
        raise InputError(
            "This network fixes the size of a batch when it is traced. In act(), write x.shape[0] "
            "for len(x), and don't loop over rows."
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


def _verify(policy: contract.Deployable, path: Path) -> float | None:
    """Return the largest difference from `predict`, in batches of other sizes than was traced."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its makers
    try:
        runtime = require("onnxruntime", "onnx")
    except InputError:
        warn("The graph is unchecked. With onnxruntime installed, the export checks itself.")
        return None
    worst = 0.0
    for inputs, wanted in (_example(policy, rows) for rows in (1, 5)):
        try:
            session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
            found = session.run(list(wanted), inputs)
        except Exception as error:  # its errors share no class
            raise EtudeError(
                f"onnxruntime can't run the graph ({first_line(error)[:300]}), so nothing is "
                "written. Run the policy with `etude serve`."
            ) from None
        for (name, ours), theirs in zip(wanted.items(), found, strict=True):
            same_form = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            gap = float(np.abs(ours.astype(float) - theirs).max()) if same_form else np.inf
            # float32 can't hold large actions, such as degrees, to the same absolute precision.
            if not gap <= TOLERANCE * max(1.0, float(np.abs(ours).max())):
                raise EtudeError(
                    f"The graph's '{name}' differs from the policy's by {gap:.2g}, so nothing is "
                    "written. Keep chance and NumPy out of act(), or run it with `etude serve`."
                )
            worst = max(worst, gap)
    return worst
