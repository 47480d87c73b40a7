"""A vision model's export has the processor and the RoPE settings of its training."""

import shutil

import pytest
import transformers
from transformers import AutoConfig
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from support import models, vision
from support.settings import YARN, as_transformers_4, key_of, read, write
from support.steps import check_step, run_step


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    vision.seeing_model("qwen2_5_vl", folder / "base")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "base")
    models.random_adapter(model, target_modules=["q_proj"]).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def seen(seeing, tmp_path):
    shutil.copytree(seeing, tmp_path, dirs_exist_ok=True)
    return tmp_path / "base", tmp_path / "adapter"


def pixel_limit(folder):
    return AutoImageProcessor.from_pretrained(folder).size["longest_edge"]


@pytest.mark.parametrize("base_is_nested", [False, True])
@pytest.mark.parametrize(
    "where", ["preprocessor_config.json", "processor_config.json", "args.json"]
)
def test_a_pixel_limit_is_kept_and_no_stale_file_outranks_it(seen, tmp_path, base_is_nested, where):
    base, adapter = seen
    images = read(base / "preprocessor_config.json")
    models.edit_json(base / "preprocessor_config.json", max_pixels=128 * 128)
    if base_is_nested:
        models.edit_json(base / "processor_config.json", image_processor=images)
    plain = check_step("merge", base, adapter=adapter)
    smaller = images | {"size": images["size"] | {"longest_edge": 6272}}
    content = {"args.json": {"max_pixels": 6272}, "preprocessor_config.json": smaller}
    write(adapter / where, content.get(where, {"image_processor": smaller}))

    assert key_of(check_step("merge", base, adapter=adapter)) != key_of(plain)
    merged = run_step("merge", base, tmp_path, adapter=adapter).path
    assert pixel_limit(merged) == 6272
    (merged / "processor_config.json").unlink()  # as transformers 4 reads it
    assert pixel_limit(merged) == 6272


def test_a_processor_that_means_the_same_and_a_higher_cap_change_nothing(seen):
    base, adapter = seen
    images = read(base / "preprocessor_config.json")
    size = images.pop("size")
    limits = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    write(adapter / "processor_config.json", {"image_processor": images | limits})
    write(adapter / "args.json", {"max_pixels": 10**7})
    assert check_step("merge", base, adapter=adapter).facts == {}


def test_a_cap_that_the_processor_cannot_hold_is_a_warning(seen):
    base, adapter = seen
    models.edit_json(base / "preprocessor_config.json", size={"height": 64, "width": 64})
    write(adapter / "args.json", {"max_pixels": 1000})
    (warning,) = check_step("merge", base, adapter=adapter).warnings
    assert "`max_pixels` is not applied" in warning


def test_the_video_processor_and_the_processors_own_settings(seen, tmp_path):
    base, adapter = seen
    models.edit_json(base / "processor_config.json", video_processor={"fps": 2})
    write(adapter / "video_preprocessor_config.json", {"fps": 1})
    write(adapter / "processor_config.json", {"image_seq_length": 9})
    merged = run_step("merge", base, tmp_path, adapter=adapter).path
    whole = read(merged / "processor_config.json")
    assert (whole["video_processor"], whole["image_seq_length"]) == ({"fps": 1}, 9)
    assert read(merged / "video_preprocessor_config.json") == {"fps": 1}


@pytest.mark.parametrize("layout", ["nested", "nested, in transformers 4", "flat"])
def test_rope_scaling_keeps_a_vision_models_sections(seen, tmp_path, layout):
    base, adapter = seen
    AutoConfig.from_pretrained(base).save_pretrained(base)
    if layout != "nested":
        as_transformers_4(base)
    if layout == "flat":
        config = read(base / "config.json")
        write(base / "config.json", config.pop("text_config") | config)
    config = AutoConfig.from_pretrained(base)
    config.save_pretrained(adapter)
    assert check_step("merge", base, adapter=adapter).facts == {}

    write(adapter / "args.json", {"rope_scaling": YARN, "max_model_len": 2048})
    (adapter / "config.json").unlink()
    loaded = AutoConfig.from_pretrained(run_step("merge", base, tmp_path, adapter=adapter).path)
    before, after = (each.text_config.rope_parameters for each in (config, loaded))
    assert after.items() >= YARN.items()
    assert [after[key] for key in ("mrope_section", "rope_theta")] == [
        before[key] for key in ("mrope_section", "rope_theta")
    ]
    assert loaded.text_config.max_position_embeddings == 2048
