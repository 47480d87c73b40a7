"""What TRL's pickled arguments mean, beyond the runs in test_real_trainers.py."""

import os
import zipfile
from argparse import Namespace
from collections import OrderedDict

import pytest
import torch
from transformers import EetqConfig

from quantship.errors import RefusedError
from quantship.lora.adapter import find_adapter, read_record
from quantship.lora.trainers.entry import QLoraConfig

from support.saved_runs import BASE, FIXTURES, saved_adapter
from support.steps import check_step


@pytest.fixture
def trained(tmp_path):
    def trained(loading, **others):
        run = saved_adapter(tmp_path / "run")
        torch.save(Namespace(model_init_kwargs=loading, **others), run / "training_args.bin")
        return run

    return trained


def test_the_pickle_is_read_and_nothing_in_it_is_run(trained, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    loading = {"quantization_config": {"load_in_4bit": True}, "dtype": torch.bfloat16}
    others = {"hook": MakesAFolder(), "table": OrderedDict(a=1)}
    record = read_record(trained(loading | {"revision": "v2"}, project="kites", **others))
    assert record.qlora == QLoraConfig("fp4", double=False, dtype="bfloat16")
    assert (record.revision, record.project) == ("v2", "kites")
    assert not (tmp_path / "made").exists()


def test_a_rounding_that_we_cannot_repeat_is_refused_by_name(trained):
    with pytest.raises(RefusedError, match="EetqConfig"):
        check_step("merge", BASE, adapter=trained({"quantization_config": EetqConfig()}))


def test_arguments_that_cannot_be_read_are_a_warning_only_if_they_are_trls(tmp_path):
    run = saved_adapter(tmp_path / "run", {"training_args.bin": "no archive"})
    assert not check_step("merge", BASE, adapter=run).warnings
    with zipfile.ZipFile(run / "training_args.bin", "w") as archive:
        archive.writestr("arguments/data.pkl", "model_init_kwargs")
    (warning,) = check_step("merge", BASE, adapter=run).warnings
    assert "training_args.bin cannot be read" in warning


def test_the_frozen_copy_for_dpo_is_passed_over_aloud():
    run = FIXTURES / "trl-dpo" / "run"
    assert find_adapter(run).folder == run / "checkpoint-3"
    checked = check_step("merge", BASE, adapter=run)
    assert "ref/adapter_model.safetensors" in " ".join(checked.details)
    assert not checked.warnings
