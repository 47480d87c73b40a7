"""Every type that transformers and vLLM share, against what docs/models.md says of it."""

import pytest

from support import architectures, models, mxfp4, survey
from support.steps import run_step

OTHERS = [name for name in architectures.SHARED if name not in architectures.LISTED]


def assert_as_documented(model_type, work):
    found = survey.row_for(model_type, survey.survey(model_type, work))
    assert found == survey.documented()[model_type]


@pytest.mark.slow
@pytest.mark.sweep(6)
@pytest.mark.parametrize("model_type", architectures.LISTED)
def test_every_method_and_effort(model_type, tmp_path):
    assert_as_documented(model_type, tmp_path)


@pytest.mark.slow
@pytest.mark.sweep(10)
@pytest.mark.parametrize("model_type", OTHERS)
def test_any_other_type_passes_or_is_refused(model_type, tmp_path):
    assert_as_documented(model_type, tmp_path)


def test_the_table_has_every_type_and_few_are_refused():
    rows = survey.documented()
    assert rows.keys() == set(architectures.SHARED)
    assert {rows[name] for name in architectures.LISTED} == {
        ("Passes with every method and effort", "Known")
    }
    assert sum(not tried.startswith("Refused") for tried, _ in rows.values()) >= 140


def test_gpt_oss_is_calibrated_from_its_mxfp4_files(tmp_path):
    mxfp4.save_gpt_oss(base := tmp_path / "base")
    rows = models.write_ids(tmp_path / "rows", models.token_rows(16, vocabulary=40))

    def kl(**options):
        ran = run_step("quantize", base, tmp_path, group_size=32, **options)
        assert ran.metrics["layers"] == 2 * (4 + 4 * 3)
        return run_step("evaluate", ran, tmp_path, data=rows, require=survey.NO_LIMITS).metrics[
            "kl"
        ]

    assert kl(calibration=str(rows)) < 0.6 * kl(method="rtn")
