"""Opens what each release stored, as write.py had it do. No archive is ever written again."""

import ast
import contextlib
import json
import re
import shutil
import sqlite3
import tarfile
from pathlib import Path

import numpy as np
import pytest
from released.use import answer
from safetensors import safe_open
from support.runs import metrics
from support.vla_models import save_tiny_pi0

import etude
from etude.data.feedback import Journal
from etude.data.lerobot import Dataset
from etude.policies.embodied.families.openvla.conventions import read_notes
from etude.policies.embodied.families.robots import RobotFamily
from etude.robots import calibration, feetech
from etude.robots.teleop import gello

ROOT = Path(__file__).parents[2]
ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.tar.xz"))
TABLES = (ROOT / "docs/runs.md").read_text().partition("## Stored formats")[2]


def read(path):
    return json.loads(Path(path).read_text())


def close_to(value):
    return value if isinstance(value, str) else pytest.approx(value, rel=1e-3, abs=1e-4)


def unpack(archive, to):
    with tarfile.open(archive) as opened:
        opened.extractall(to, filter="data")


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def expected(request):
    unpack(request.param, ".")
    return read("expected.json")


@pytest.mark.parametrize("name", ["sharded", "replay", "language", "staged", "embodied", "robot"])
def test_a_run_answers_evaluates_and_goes_on_as_it_did(expected, name):
    run, history = expected["runs"][name], metrics(name)
    assert answer(name, run["obs"]) == close_to(run["answer"])
    if run["eval"]:
        found = etude.evaluate(name, run["moved"])
        assert found["reward"] == close_to(run["eval"]["reward"])
        assert found.keys() >= run["eval"].keys()
    summary, keys = read(f"{name}/summary.json"), run["keys"] | run["longer"]
    if name == "language":  # its starting model is known by its path, and nothing else has changed
        with pytest.raises(etude.InputError, match=r":\n  - policy.model was [^\n]+\nUndo"):
            etude.train(run["recipe"], keys)
        keys["train.allow_changes"] = True
    assert etude.train(run["recipe"], keys).summary.keys() >= summary.keys()
    lines = metrics(name)
    assert lines[: len(history)] == history and len(lines) == len(run["metrics"]) > len(history)
    for line, was in zip(lines, run["metrics"], strict=True):
        assert {key: line[key] for key in was} == close_to(was)


def test_finished_stages_are_not_done_again(expected):
    run = expected["runs"]["staged"]
    before = {path: path.read_bytes() for path in Path("staged/stages").rglob("*.safetensors")}
    summary = read("staged/summary.json")
    found = etude.train(run["recipe"], run["keys"]).summary
    assert found["stages"]["labels"] == summary["stages"]["labels"]
    assert {path: path.read_bytes() for path in before} == before


def test_a_data_set_is_read_whole_and_grows(expected):
    data = Dataset(Path("staged/stages/demos"))
    assert data.embodiment.cameras == {"top": [16, 16]}
    keys = {"data.path": "staged/stages/demos", "data.held_out": 0, "eval.episodes": 0}
    frames = read("staged/summary.json")["stages"]["demos"]["frames"]
    assert (
        etude.train("sft", keys | {"train.epochs": 1, "algorithm.minibatch_size": 2}).summary[
            "steps"
        ]
        == frames
    )
    more = etude.collect("staged/stages/demos/config.yaml", {"collect.episodes": 3}).summary
    assert more["episodes"] == more["successes"] == 3


def test_an_adapter_is_exported_and_completions_keep_their_fields(expected):
    weights = "adapter_model.safetensors"
    exported = etude.export("language", "adapter", "adapter") / weights
    assert exported.read_bytes() == Path("language/model/adapter", weights).read_bytes()
    etude.evaluate("language", expected["runs"]["language"]["moved"], completions="new.jsonl")
    old, new = (
        Path(p).read_text().splitlines() for p in ("language/completions.jsonl", "new.jsonl")
    )
    for was, now in zip(map(json.loads, old), map(json.loads, new), strict=True):
        assert {key: now[key] for key in was} == was


def test_published_models(expected):
    assert answer("pipeline", expected["pipeline"]["obs"]) == pytest.approx(
        expected["pipeline"]["answer"], abs=1
    )
    shutil.copy("embodiment.json", save_tiny_pi0("pi0"))
    policy, note = etude.load("pi0"), read("embodiment.json")
    assert policy.embodiment == Dataset(Path("staged/stages/demos")).embodiment
    assert len(answer("pi0", expected["runs"]["staged"]["obs"])) == 3 * note["chunk"]
    assert read_notes(Path("family")) == {"name": "openvla", "gripper": "auto", "cameras": ["top"]}
    assert RobotFamily.noted_keys(Path("family")) == {"robot": "gr1"}


def test_an_onnx_export_is_run_from_its_description(expected):
    import onnxruntime

    run, (name,) = expected["runs"]["replay"], read("onnx/policy.json")["inputs"]
    session = onnxruntime.InferenceSession("onnx/policy.onnx")
    assert session.run(None, {name: np.float32([run["obs"]])})[0][0] == close_to(run["answer"])


def test_feedback_and_calibrations(expected):
    with contextlib.closing(Journal(Path(), "words", remember=3)) as journal:
        (judged,) = journal.read(0, 5)
    assert (judged.accepted, judged.sample.logprobs) == (True, [-0.25, -0.5])
    wrist = calibration.load("so101/calibration.json", feetech.Calibration).wrist_roll
    assert (wrist.id, wrist.homing_offset, wrist.range_max) == (5, -7, 3300)
    assert calibration.load("gello/calibration.json", gello.Calibration).signs == [1, -1]


def _version(path):
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            return int(file.metadata()["format"])
    if path.suffix == ".sqlite":
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]
    return int(re.search(r'"format": ?(\d+)', path.read_text())[1])


def test_every_version_of_every_format_has_a_fixture():
    for archive in ARCHIVES:
        unpack(archive, archive.name)
    rows = re.findall(r"(?m)^\| (.+?) \| ([\d, ]+) \| `([^`]+)` \| ", TABLES)
    found = {name: sorted({_version(p) for p in Path().rglob(file)}) for name, _, file in rows}
    assert found == {name: json.loads(f"[{versions}]") for name, versions, _ in rows}
    for path in filter(Path.is_file, Path().rglob("*")):
        assert not re.search(rb"/(home|Users|root|work)/|site-packages", path.read_bytes()), path


def _versions_in(source):
    """Return the numbers that are named FORMAT, and those given to a manifest as they are."""
    found = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign):
            pairs = [(node.targets[0], node.value)]
            if all(isinstance(side, ast.Tuple) for side in pairs[0]):
                pairs = zip(node.targets[0].elts, node.value.elts, strict=False)
            found |= {name.id: x for name, x in pairs if getattr(name, "id", "").endswith("FORMAT")}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("write_manifest"):
            found[ast.unparse(node.args[0])] = node.args[1]
    return [x.value for x in found.values() if type(getattr(x, "value", None)) is int]


def test_the_tables_have_every_version_in_the_source():
    sources = (path.read_text() for path in Path(etude.__file__).parent.rglob("*.py"))
    marked = (source for source in sources if re.search("FORMAT|write_manifest", source))
    listed = map(int, re.findall(r"(?m)^\| [^|]+ \| (?:\d+, )*(\d+) \|", TABLES))
    assert sorted(n for source in marked for n in _versions_in(source)) == sorted(listed)
