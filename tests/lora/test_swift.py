"""What ms-swift's arguments mean, beyond the runs in test_real_trainers.py."""

import json

import pytest

from quantship.errors import RefusedError
from quantship.lora.adapter import find_adapter, read_record
from quantship.lora.trainers.entry import QLoraConfig
from quantship.model.kinds import task_of

from support.saved_runs import BASE, FIXTURES, ODD_VALUES, saved_adapter
from support.steps import check_step

LENGTH, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
LINEAR = {"type": "linear", "factor": 4}
KEYS = """rope_scaling max_model_len max_length model_kwargs max_pixels columns template dataset
new_special_tokens quant_method quant_bits tuner_type task_type system project
torch_dtype""".split()


@pytest.fixture
def trained(tmp_path):
    return lambda **arguments: saved_adapter(tmp_path / "run", {"args.json": json.dumps(arguments)})


@pytest.mark.parametrize(
    ("scaling", "length", "changes"),
    [
        (LINEAR, 2048, {"rope_scaling": LINEAR, LENGTH: 2048}),
        (json.dumps(LINEAR), None, {"rope_scaling": LINEAR}),
        ("linear", 1600, {"rope_scaling": LINEAR, LENGTH: 1600}),
        (LINEAR | {ORIGINAL: 512, "rope_theta": 1e4}, None, {"rope_scaling": LINEAR}),
        ({"rope_type": "default", "factor": 1.0, "rope_theta": 1e4, ORIGINAL: 512}, 256, {}),
        ({"rope_type": "default", "rope_theta": 1e6}, None, {"rope_theta": 1e6}),
        (None, 1024, {LENGTH: 1024}),
        (None, 256, {}),
    ],
)
def test_rope_scaling_and_the_context(trained, scaling, length, changes):
    record = read_record(trained(rope_scaling=scaling, max_model_len=length))
    assert record.config({LENGTH: 512, "rope_theta": 1e4}) == changes


@pytest.mark.parametrize(
    ("arguments", "limits"),
    [
        ({"max_pixels": 1000}, {"max_pixels": 1000}),
        ({"rescale_image": -1}, {}),
        ({"max_pixels": 1000, "model_kwargs": {"MAX_PIXELS": "500"}}, {"max_pixels": 500}),
        ({"model_kwargs": '{"image_max_token_num": 4}'}, {"max_pixels": 4 * 32 * 32}),
    ],
)
def test_limits_on_images(trained, arguments, limits):
    assert read_record(trained(**arguments)).processor == limits


@pytest.mark.parametrize(
    ("arguments", "tokens"),
    [
        ({"template": "qwen2_5"}, ("<|im_end|>",)),
        ({"template": "qwen2_5", "use_chat_template": False}, ()),
        ({"template_meta": "Meta(prefix=['<bos>'], suffix=['<turn|>\\n'])"}, ("<turn|>",)),
        ({"template": "default", "template_meta": "Meta(suffix=[['eos_token_id']])"}, ()),
    ],
)
def test_the_token_that_closed_replies(trained, arguments, tokens):
    assert read_record(trained(**arguments)).end_tokens == tokens


def test_bits_count_only_where_something_rounds_to_them(trained):
    assert read_record(trained(quant_bits=4)).qlora is None
    record = read_record(trained(quant_bits=4, tuner_backend="unsloth"))
    assert record.qlora == QLoraConfig("nf4", text_only=True)


def test_an_embedding_model_is_not_exported_to_generate(trained):
    assert (
        task_of(check_step("merge", BASE, adapter=trained(task_type="embedding")).model) == "embed"
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("task_type", "decision"),
        ("init_strategy", "normal"),
        ("rope_scaling", "cubic"),
        ("rope_scaling", {"type": "yarn", "factor": []}),
    ],
)
def test_what_cannot_be_repeated_is_refused_by_name(trained, key, value):
    with pytest.raises(RefusedError, match=key):
        check_step("merge", BASE, adapter=trained(**{key: value}))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"train_type": "longlora"}, "LongLoRA"),
        ({"model_kwargs": {"FPS_MAX_FRAMES": 12}}, "fps_max_frames"),
        ({"external_plugins": ["plugin.py"]}, "plugins"),
    ],
)
def test_what_the_export_goes_without_is_a_warning(trained, arguments, named):
    (warning,) = check_step("merge", BASE, adapter=trained(**arguments)).warnings
    assert named in warning


def test_the_adapter_that_pissa_began_with_is_not_taken_for_its_result():
    (start,) = FIXTURES.glob("swift-4-pissa/run/*/initial_model")
    with pytest.raises(RefusedError, match="before any training"):
        check_step("merge", BASE, adapter=start)


def test_what_a_real_run_gives_init():
    record = read_record(find_adapter(FIXTURES / "swift-4-plain" / "run").folder)
    assert (record.training_data, record.system) == (("chats.jsonl",), "You know kites.")
    assert (record.columns, record.project, record.revision) == ({}, None, None)


@pytest.mark.parametrize(
    ("renamed", "columns"),
    [
        ({"ask": "query", "say": "response", "id": "key"}, {"prompt": "ask", "completion": "say"}),
        ({"article": "input"}, {"prompt": ["instruction", "article"]}),
    ],
)
def test_its_columns_become_ours(trained, renamed, columns):
    record = read_record(trained(columns=renamed, dataset=["a.csv#500"], hub_model_id="me/kites"))
    assert (record.columns, record.training_data, record.project) == (columns, ("a.csv",), "kites")


@pytest.mark.parametrize("value", ODD_VALUES, ids=lambda value: repr(value)[:12])
def test_an_odd_value_is_read_or_refused(trained, value):
    for key in KEYS:
        try:
            record = read_record(trained(**{"rope_scaling": "yarn"} | {key: value}))
            changes = record.config({LENGTH: 512}) if record.config else {}
        except RefusedError as error:
            assert key in str(error)
        else:
            assert changes.keys() <= {"rope_scaling", LENGTH}
