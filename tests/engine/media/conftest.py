import copy
from functools import cache

import pytest

from regraft.models.loading import processor

import media_families


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    """`family_folder(name)` gives the folder of a tiny model of `media_families`. Tests must not change it."""
    return cache(lambda name: media_families.save(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def family(family_folder, monkeypatch):
    """As `family_folder`, and a processor that cannot be loaded here is made by hand."""

    def folder_of(name):
        def load(source, config, tokenizer, *others):
            return media_families.by_hand(name, copy.deepcopy(tokenizer))

        if name in media_families.NEEDS:
            monkeypatch.setattr(processor, "load_processor", load)
        return family_folder(name)

    return folder_of
