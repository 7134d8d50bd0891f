import numpy as np
import pytest
import torch

from etude.core.embodiment import Embodiment
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.core.tree import leaves
from etude.data.images import augmented
from etude.data.lerobot import Writer
from etude.data.recordings import Recordings, RecordingsConfig, windows
from etude.data.stream import Stream


@pytest.fixture(scope="module", params=[False, True], ids=["png", "mp4"])
def path(request, tmp_path_factory):
    """10 episodes of 25 frames. State, action and brightness all count the frames."""
    folder = tmp_path_factory.mktemp("recordings") / "data"
    writer = Writer(folder, Embodiment({"top": [64, 64]}, 1, 1, 10), video=request.param, notes={})
    for episode, frames in enumerate(np.arange(250).reshape(10, 25)):
        writer.add(
            images={
                "top": np.zeros((25, 64, 64, 3), np.uint8)
                + frames.astype(np.uint8)[:, None, None, None]
            },
            state=frames[:, None],
            action=frames[:, None],
            instruction=[f"task {episode}"] * 25,
            columns={
                "next.success": (frames % 25 == 24) & (episode < 3),
                "intervention": frames % 50 < 2,
            },
            notes={},
        )
    return str(folder)


def recordings(path, **keys):
    return Recordings(RecordingsConfig(path=path, **keys))


def test_windows_by_hand():
    usable, last = np.array([1, 1, 1, 1, 0, 1], bool), np.array([0, 1, 0, 0, 0, 1], bool)
    found = windows(np.arange(6), usable, last, 3)
    assert found["mask"].sum(1).tolist() == [2, 1, 2, 1, 0, 1]
    assert found["action"].tolist() == [[0, 1, 1], [1] * 3, [2, 3, 3], [3] * 3, [4] * 3, [5] * 3]


@pytest.mark.parametrize("buffer_mb", [1, 512])
def test_an_epoch_has_each_training_frame_once_within_the_buffer(path, buffer_mb):
    data = recordings(path, held_out=3, buffer_mb=buffer_mb)
    stream, epochs = Stream(data, 2, seed=0), [[], []]
    for start in range(0, 350, 25):
        batch = stream.take(range(start, start + 25))
        assert sum(x.nbytes for x in leaves(stream._held[1])) <= buffer_mb * 2**20 / 2
        frames = batch["obs"]["state"][:, 0]
        assert (batch["obs"]["images"]["top"][:, 9, 9, 0] - frames).abs().max() <= 2
        assert torch.equal(batch["action"][:, 0, 0], frames)
        assert torch.equal(batch["mask"][:, 1], frames % 25 < 24)
        epochs[start // 175] += frames.tolist()
    expected = [25 * episode + n for episode in data.splits["train"] for n in range(25)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == expected and epochs[0] != epochs[1]
    assert Stream(data, 2, 0).take(range(170, 180))["obs"]["state"][:, 0].tolist() == [
        *epochs[0][170:],
        *epochs[1][:5],
    ]


@pytest.mark.parametrize(("count", "successes"), [(3, 1), (4, 1), (6, 2), (7, 2)])
def test_a_classifier_holds_out_successes_in_proportion(path, count, successes):
    splits = Recordings(RecordingsConfig(path=path, held_out=count), stratified=True).splits
    assert sum(episode < 3 for episode in splits["train"]) == 3 - successes


def test_episodes_are_chosen_and_held_out_apart(path):
    splits = recordings(path, episodes=["0-4", 7], held_out=0.5).splits
    assert sorted(e for split in splits.values() for e in split) == [0, 1, 2, 3, 4, 7]
    assert [len(splits[name]) for name in ("train", "validation", "test")] == [3, 1, 2]
    assert recordings(path, keep="successes", held_out=0).splits["train"] == [0, 1, 2]
    corrections = recordings(path, keep="interventions", held_out=0)
    assert corrections.splits["train"] == [0, 2, 4, 6, 8]
    assert corrections.read(2, 0, 4, 3)["mask"].sum(1).tolist() == [2, 1, 0, 0]


def test_statistics_of_relative_actions_are_of_changes_within_a_chunk(path):
    found = recordings(path).normalization("mean_std", relative=1, horizon=3)
    changes = np.repeat([0, 1, 2], [25, 24, 23])
    assert [*found.action_shift, *found.action_scale] == pytest.approx(
        [changes.mean(), changes.std()]
    )


def test_statistics_come_from_the_training_episodes_alone(path):
    data = recordings(path, held_out=4)
    values = np.concatenate([np.arange(25) + 25 * e for e in data.splits["train"]])
    found = data.normalization("mean_std")
    assert [*found.action_shift, *found.action_scale] == pytest.approx(
        [values.mean(), values.std()]
    )
    found, (low, high) = data.normalization("quantile"), np.quantile(values, [0.01, 0.99])
    assert [*found.state_shift, *found.state_scale] == pytest.approx(
        [(high + low) / 2, (high - low) / 2]
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"episodes": ["5-10"]}, "has episodes 0 to 9"),
        ({"episodes": ["first"]}, "is no episode"),
        ({"held_out": 10}, "leaves none to train on"),
        ({"cameras": {"tp": "front"}}, "'top'"),
        ({"keep": "successes", "success_key": "next.sucess"}, "next.success"),
        ({"action_units": ["m", "m"]}, "an action has 1"),
    ],
)
def test_what_is_wrong_is_named(path, keys, words):
    with pytest.raises(InputError, match=words):
        recordings(path, **keys)


def test_augmentation_stays_within_its_bounds():
    images, keys = torch.zeros(200, 20, 20, 3, dtype=torch.uint8), torch.arange(200) * 7919
    images[:, 10, 10] = 200
    places = augmented(images, Rng(keys), 0.1, 0)[..., 0].nonzero()[:, 1:]
    assert len(places) == 200 and places.unique().tolist() == [8, 9, 10, 11, 12]
    grey = augmented(torch.full_like(images, 100), Rng(keys), 0, 0.2)
    assert grey.dtype == torch.uint8 and 80 <= grey.min() < 85 and 115 < grey.max() <= 120
