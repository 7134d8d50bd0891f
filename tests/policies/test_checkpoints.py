from pathlib import Path

from etude.policies.embodied.families import checkpoints, starvla


def test_no_file_of_a_checkpoint_names_code_or_allows_it(monkeypatch):
    stated = {"name": "theirs:Code", "remote_code": True, "model": "other", "chunk": 3}
    monkeypatch.setattr(starvla.StarVla, "stated_keys", lambda folder: stated)
    assert checkpoints.stated_keys(Path()) == {"name": "starvla", "chunk": 3}
