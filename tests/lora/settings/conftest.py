"""A base and an adapter for it, which each test may change."""

import shutil

import pytest

from support import models


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    models.save_model(models.make_model(), folder / "base")
    models.random_adapter(models.load_model(folder / "base")).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def base(originals, tmp_path):
    return shutil.copytree(originals / "base", tmp_path / "base")


@pytest.fixture
def adapter(originals, tmp_path):
    return shutil.copytree(originals / "adapter", tmp_path / "adapter")
