from pathlib import Path

import pytest
from huggingface_hub import constants

from etude.core.errors import InputError
from etude.core.hub import require_model_name


def test_a_folder_named_like_the_owner_does_not_hide_a_downloaded_model(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "cache")
    require_model_name("owner/model")
    Path("owner").mkdir()
    with pytest.raises(InputError, match="hf download owner/model"):
        require_model_name("owner/model")
    Path("cache/models--owner--model").mkdir(parents=True)
    require_model_name("owner/model")
