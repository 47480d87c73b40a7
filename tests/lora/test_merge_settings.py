"""What training changed besides the weights reaches the export, or is refused by name."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import quantship
from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.errors import Problem, RefusedError
from quantship.lora import settings
from quantship.steps.common.options import Target
from quantship.steps.common.privacy import public_metrics
from quantship.steps.merge import STEP, Merge

from support import models, vision
from support.merging import assert_close, load_strictly
from support.steps import check_step, run_step

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
SPARE = len(models.make_tokenizer())  # the first row that no token has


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


def read(file):
    return json.loads(file.read_text())


def write(file, content):
    file.write_text(json.dumps(content))


def save_config(base, adapter, **changes):
    write(adapter / "config.json", read(base / "config.json") | changes)


def key_of(checked):
    return checked.facts, sorted(checked.inputs)


def as_transformers_4(folder):
    config = read(folder / "config.json")
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    if local := rope.pop("sliding_attention", None):
        rope, text["rope_local_base_freq"] = rope["full_attention"], local["rope_theta"]
    text["rope_theta"] = rope.pop("rope_theta")
    text["rope_scaling"] = {**rope, "type": "mrope"} if "mrope_section" in rope else None
    write(folder / "config.json", config)


def live_with(base, adapter, **changes):
    """The live PEFT model of an adapter that was trained with these changes to the config."""
    config = AutoConfig.from_pretrained(base)
    if scaling := changes.pop("rope_scaling", None):
        config.rope_parameters.get("full_attention", config.rope_parameters).update(scaling)
    config.update(changes)
    model = models.AutoModelForCausalLM.from_pretrained(base, config=config, dtype=torch.float32)
    live = models.random_adapter(model)
    live.save_pretrained(adapter)
    return live


def assert_is_live(ran, live, base):
    assert_close(*map(models.logits, (load_strictly(ran.path), live, models.load_model(base))))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("is_old", [False, True], ids=["transformers 5", "transformers 4"])
@pytest.mark.parametrize("where", ["args.json", "config.json"])
def test_rope_scaling_reaches_the_export(tmp_path, family, is_old, where):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if family != "llama" else {}
    model, adapter = models.make_model(family, **layers), tmp_path / "adapter"
    model.config.rope_parameters.get("full_attention", model.config.rope_parameters).update(
        rope_theta=5000.0
    )
    base = models.save_model(model, tmp_path / "base")
    if is_old:
        as_transformers_4(base)
    live = live_with(base, adapter, rope_scaling=LINEAR, max_position_embeddings=2048)
    if where == "args.json":
        recorded = {"rope_scaling": {"type": "linear", "factor": 4}, "max_model_len": 2048}
        write(adapter / where, recorded)
    else:
        live.config.save_pretrained(adapter)

    ran = run_step("merge", base, tmp_path, adapter=adapter)
    assert_is_live(ran, live, base)
    loaded = AutoConfig.from_pretrained(ran.path)
    full = loaded.rope_parameters.get("full_attention", loaded.rope_parameters)
    assert full.items() >= (LINEAR | {"rope_theta": 5000.0}).items()
    assert loaded.max_position_embeddings == 2048
    written = read(ran.path / "config.json")
    assert ("rope_parameters" in written, "rope_scaling" in written) == (not is_old, is_old)
    assert check_step("merge", base, adapter=adapter).model.config == written


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN, "max_position_embeddings": 2048},
        {"rope_scaling": {"rope_theta": 50.0}},
        {"sliding_window": 4},
        {"rms_norm_eps": 0.01, "hidden_act": "gelu"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_saved_config_is_applied(tmp_path, changes):
    base = models.save_model(models.make_model("mistral"), tmp_path / "base")
    live = live_with(base, adapter := tmp_path / "adapter", **changes)
    live.config.save_pretrained(adapter)
    assert_is_live(run_step("merge", base, tmp_path, adapter=adapter), live, base)
    with pytest.raises(AssertionError):
        plain = run_step("merge", base, tmp_path, adapter=adapter, ignore="config.json")
        assert_is_live(plain, live, base)


def test_saving_a_config_again_changes_nothing(tmp_path):
    base = models.save_model(models.make_model("qwen2"), tmp_path / "base")
    as_transformers_4(base)
    published = read(base / "config.json") | {"sliding_window": 32768}
    write(base / "config.json", {k: v for k, v in published.items() if k not in ("layer_types",)})
    live = live_with(base, adapter := tmp_path / "adapter")
    plain = check_step("merge", base, adapter=adapter)
    live.config.update({"use_cache": False, "attention_dropout": 0.1, "unsloth_version": "2026.1"})
    live.config.save_pretrained(adapter)
    assert read(adapter / "config.json")["sliding_window"] is None

    checked = check_step("merge", base, adapter=adapter)
    assert (checked.model, checked.details) == (plain.model, plain.details)
    assert key_of(checked) == key_of(plain)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_hidden_layers", 1),
        ("attention_bias", True),
        ("num_attention_heads", 8),
        ("model_type", "gemma"),
        ("vocab_size", 512),
        ("rope_scaling", {"type": "cubic", "factor": 2}),
        ("rope_scaling", {"type": "linear"}),
        ("rope_scaling", {"type": "llama3", "factor": 2}),
        ("rope_scaling", "linear"),
        ("max_position_embeddings", "long"),
        ("rope_theta", 0),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused_until_it_is_ignored(base, adapter, name, value):
    as_transformers_4(base)
    save_config(base, adapter, **{name: value})
    with pytest.raises(RefusedError, match=rf"(?s)`{name}.*`ignore: \[{name}\]`"):
        check_step("merge", base, adapter=adapter)
    checked = check_step("merge", base, adapter=adapter, ignore=name)
    assert checked.model.config == read(base / "config.json")
    assert (checked.details[-1], checked.warnings) == (f"  ignored: {name}", [])


def test_a_head_that_training_untied_and_did_not_save_is_refused(tmp_path):
    base = models.save_model(models.make_model(tie_word_embeddings=True), tmp_path / "base")
    live_with(base, adapter := tmp_path / "adapter")
    save_config(base, adapter, tie_word_embeddings=False)
    with pytest.raises(RefusedError, match="tie_word_embeddings: false"):
        check_step("merge", base, adapter=adapter)


def test_what_changes_no_arithmetic_is_passed_over_aloud(base, adapter):
    save_config(base, adapter, max_position_embeddings=128, team="kites")
    checked = check_step("merge", base, adapter=adapter)
    assert (checked.model.config, checked.facts) == (read(base / "config.json"), {})
    passed = [line.split()[2] for line in checked.details if line.startswith("  passed over:")]
    assert sorted(passed) == ["max_position_embeddings", "team"]


def test_a_name_in_ignore_that_leaves_nothing_out_is_a_warning(base, adapter):
    (warning,) = check_step("merge", base, adapter=adapter, ignore="rope").warnings
    assert "`ignore` names rope" in warning


def recording(monkeypatch, **fields):
    real = settings.read_record
    monkeypatch.setattr(settings, "read_record", lambda folder: replace(real(folder), **fields))


def test_a_setting_that_cannot_be_repeated_is_refused_by_name(base, adapter, monkeypatch):
    recording(monkeypatch, unrepeatable={"relora": Problem("`relora` changed the base")})
    with pytest.raises(RefusedError, match=r"changed the base\n.*`ignore: \[relora\]`"):
        check_step("merge", base, adapter=adapter)
    assert (
        "  ignored: relora" in check_step("merge", base, adapter=adapter, ignore="relora").details
    )


def test_adapters_must_agree(base, adapter, tmp_path):
    other = shutil.copytree(adapter, tmp_path / "other")
    save_config(base, adapter, rope_scaling=LINEAR, max_position_embeddings=1024)
    (warning,) = check_step("merge", base, adapter=[adapter, other]).warnings
    assert "`rope_scaling` applies to other too" in warning
    for theirs in ({}, {"rope_scaling": YARN}):
        save_config(base, other, **theirs)
        with pytest.raises(RefusedError, match="trained with another `rope_scaling`"):
            check_step("merge", base, adapter=[adapter, other])
    save_config(base, other, rope_scaling=LINEAR, max_position_embeddings=2048)
    config = check_step("merge", base, adapter=[adapter, other]).model.config
    assert (config["rope_parameters"]["factor"], config["max_position_embeddings"]) == (4, 2048)


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # whose class adds a token of its own
def test_recorded_tokens_get_the_ids_that_training_gave_them(tmp_path, family):
    base = models.save_model(models.make_model(family), tmp_path / "base")
    live_with(base, adapter := tmp_path / "adapter")
    plain = check_step("merge", base, adapter=adapter)
    tokens = ["<zebra>", "<|end|>", "<aardvark>"]
    write(adapter / "args.json", {"new_special_tokens": tokens})
    trained = AutoTokenizer.from_pretrained(base)
    trained.add_special_tokens({"additional_special_tokens": tokens})

    loaded = AutoTokenizer.from_pretrained(run_step("merge", base, tmp_path, adapter=adapter).path)
    text = "a<aardvark> kite <zebra><|end|>"
    assert loaded.encode(text) == trained.encode(text)
    assert [len(loaded.encode(token)) for token in tokens] == [1, 1, 1]
    assert loaded.decode(loaded.encode(text), skip_special_tokens=True) == "a kite "
    checked = check_step("merge", base, adapter=adapter)
    assert key_of(checked) != key_of(plain)
    assert (
        read(checked.model.side_files["tokenizer.json"])["added_tokens"][-1]["content"] == tokens[2]
    )


def test_two_adapters_cannot_give_one_id_to_two_tokens(base, adapter, tmp_path):
    other, tokenizer = shutil.copytree(adapter, tmp_path / "other"), models.make_tokenizer()
    tokenizer.add_tokens(["<boat>"], special_tokens=True)
    tokenizer.save_pretrained(other)
    write(adapter / "args.json", {"new_special_tokens": ["<kite>"]})
    with pytest.raises(RefusedError, match="trained with another `added_tokens`"):
        check_step("merge", base, adapter=[adapter, other])
    write(adapter / "args.json", {"new_special_tokens": ["<boat>", "<kite>"]})
    merged = run_step("merge", base, tmp_path, adapter=[adapter, other]).path
    assert AutoTokenizer.from_pretrained(merged).encode("<boat><kite>") == [SPARE, SPARE + 1]


def test_recorded_tokens_need_rows(base, adapter, tmp_path):
    tokens = [f"<new {n}>" for n in range(models.VOCABULARY - SPARE + 1)]
    write(adapter / "args.json", {"new_special_tokens": tokens})
    with pytest.raises(RefusedError, match=f"a token 384, {tokens[-1]}, but .* only 384 rows"):
        check_step("merge", base, adapter=adapter)

    model = models.load_model(base)
    model.resize_token_embeddings(512, mean_resizing=False)
    live = models.random_adapter(model, modules_to_save=["embed_tokens", "lm_head"])
    live.save_pretrained(adapter)
    assert not check_step("merge", base, adapter=adapter).warnings
    ran = run_step("merge", base, tmp_path, adapter=adapter)
    assert AutoTokenizer.from_pretrained(ran.path).encode(tokens[-1]) == [384]
    assert_is_live(ran, live, base)


def test_a_token_that_the_base_has_beyond_its_rows_is_no_fault_of_the_adapters(base, adapter):
    tokenizer = models.make_tokenizer()
    tokenizer.add_tokens([f"<unused {n}>" for n in range(models.VOCABULARY - SPARE + 1)])
    tokenizer.save_pretrained(base)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(adapter)
    details = check_step("merge", base, adapter=adapter).details
    assert "  tokenizer: its own, for its chat template" in details


def test_a_token_that_was_renamed_in_the_settings_alone(base, adapter, tmp_path):
    write(adapter / "added_tokens.json", {"<|user|>": 1})
    loaded = AutoTokenizer.from_pretrained(run_step("merge", base, tmp_path, adapter=adapter).path)
    assert (loaded.encode("<|user|>"), len(loaded)) == ([1], SPARE)


@pytest.mark.parametrize(("flag", "is_taken"), [("add_bos_token", True), ("add_eos_token", False)])
def test_a_tokenizers_switches(base, adapter, flag, is_taken):
    models.make_tokenizer().save_pretrained(adapter)
    for folder in (base, adapter):
        models.edit_json(folder / "tokenizer_config.json", **{flag: folder == adapter})
    checked = check_step("merge", base, adapter=adapter)
    assert read(checked.model.side_files["tokenizer_config.json"])[flag] == is_taken
    assert bool(checked.facts) == is_taken


def test_the_qlora_record_is_listed_with_its_file(base, adapter):
    save_config(base, adapter, quantization_config={"load_in_8bit": True})
    checked = check_step("merge", base, adapter=adapter)
    assert "  QLoRA: int8 in config.json" in checked.details
    assert "quantization_config" not in checked.model.config
    details = check_step("merge", base, adapter=adapter, base_quantization="none").details
    assert "  QLoRA: in config.json, and not used" in details


@pytest.mark.parametrize("damage", [{"eos_token": [1]}, {"added_tokens_decoder": {"a": 1}}])
def test_a_damaged_tokenizer_is_refused_until_it_is_ignored(base, adapter, damage):
    write(adapter / "tokenizer_config.json", damage)
    with pytest.raises(RefusedError, match="the tokenizer's files are damaged"):
        check_step("merge", base, adapter=adapter)
    checked = check_step("merge", base, adapter=adapter, ignore="tokenizer")
    assert {file.parent for file in checked.model.side_files.values()} == {base}


def test_a_recorded_end_token_and_template(base, adapter, tmp_path, monkeypatch):
    template = "{{ messages[0].content }}{{ eos_token }}"
    recording(monkeypatch, special_tokens={"eos_token": "<done>"}, chat_template=template)
    ran = run_step("merge", base, tmp_path, adapter=adapter)
    loaded = AutoTokenizer.from_pretrained(ran.path)
    assert loaded.apply_chat_template(models.chat("", ""), return_dict=False) == [SPARE]
    assert load_strictly(ran.path).generation_config.eos_token_id == [SPARE, 2]


@pytest.mark.parametrize("has_file", [True, False])
def test_transformers_stops_at_the_tokenizers_end_token(base, adapter, tmp_path, has_file):
    if not has_file:
        (base / "generation_config.json").unlink()
    prompt = models.token_rows(1)
    plain = load_strictly(run_step("merge", base, tmp_path, adapter=adapter).path)
    *_, first, _, _ = plain.generate(prompt, max_new_tokens=3)[0].tolist()
    tokenizer = models.make_tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(first)
    tokenizer.save_pretrained(adapter)

    ran = run_step("merge", base, tmp_path, adapter=adapter)
    reply = load_strictly(ran.path).generate(prompt, max_new_tokens=3)[0, prompt.shape[1] :]
    assert reply.tolist() == [first]
    assert read(ran.path / "generation_config.json")["eos_token_id"] == [first, 2]
    assert read(ran.path / "config.json")["eos_token_id"] == first


def test_the_token_that_closed_trainings_replies_stops(base, adapter, tmp_path, monkeypatch):
    recording(monkeypatch, end_tokens=("<|start|>", "<|end|>", "<unknown>"))
    ran = run_step("merge", base, tmp_path, adapter=adapter)
    assert read(ran.path / "generation_config.json")["eos_token_id"] == [1, 2]
    assert AutoTokenizer.from_pretrained(ran.path).eos_token == "<|end|>"


def test_the_trainers_generation_config_is_taken_without_its_cap(base, adapter, tmp_path):
    own = {"do_sample": True, "temperature": 0.3, "eos_token_id": 7, "max_new_tokens": 64}
    transformers.GenerationConfig(**own, use_cache=False).save_pretrained(adapter)
    loaded = load_strictly(
        run_step("merge", base, tmp_path, adapter=adapter).path
    ).generation_config
    assert (loaded.temperature, loaded.eos_token_id) == (0.3, [7, 2])
    assert (loaded.max_new_tokens, loaded.use_cache) == (None, True)


def test_files_that_were_only_saved_again_leave_the_bases(base, adapter, tmp_path):
    models.make_tokenizer().save_pretrained(adapter)
    models.load_model(base).generation_config.save_pretrained(adapter)
    checked = check_step("merge", base, adapter=adapter)
    assert checked.facts == {}
    assert {file.parent for file in checked.model.side_files.values()} == {base}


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


def test_a_base_whose_vocabulary_is_yet_to_be_downloaded_has_the_same_key(base, adapter):
    recorded = {"new_special_tokens": ["<kite>"], "rope_scaling": LINEAR}
    write(adapter / "args.json", recorded)
    tokenizer = models.make_tokenizer()
    tokenizer.eos_token = "<|start|>"
    tokenizer.save_pretrained(adapter)
    given = (Merge(adapter=adapter), describe(local_folder(base)), Target())
    downloaded = STEP.check(*given)
    (base / "tokenizer.json").unlink()
    assert key_of(STEP.check(*given)) == key_of(downloaded)
    assert downloaded.facts.keys() == {"trained config", "trained tokenizer", "trained generation"}


def test_later_steps_and_the_plan_see_it_all(project):
    base, run = project.folder / "base", project.folder / "run"
    checkpoint = shutil.copytree(project.folder / "adapter", run / "checkpoint-3")
    recorded = {"rope_scaling": LINEAR | {"factor": 16}, "new_special_tokens": ["<kite>"]}
    write(checkpoint / "args.json", recorded)
    models.edit_json(checkpoint / "adapter_config.json", experiment_name="kites")
    for name in ("optimizer.pt", "rng_state.pth"):
        torch.save({}, checkpoint / name)
    project.write(
        {"uses": "merge", "adapter": "run"},
        {"uses": "quantize", "method": "rtn", "bits": 8},
        {"uses": "evaluate", "data": "heldout.jsonl", "require": {"max_kl": 0.002}},
    )
    plan = quantship.plan(project.spec, store=project.store)
    assert plan.steps["merge"].details == (
        "adapter: run/checkpoint-3",
        "  trainer: ms-swift, by args.json",
        "  weights: adapter_model.safetensors",
        "  applied: rope_scaling (rope_type: linear, factor: 16) in args.json",
        "  applied: added_tokens (<kite>) in args.json",
        "  not the model: optimizer.pt, rng_state.pth",
    )
    assert any("`experiment_name`" in warning for warning in plan.warnings)

    steps = project.run_here()
    (taken,) = public_metrics("merge", steps["merge"]["metrics"])["taken"]
    assert taken["applied"] == [line[11:] for line in plan.steps["merge"].details[3:5]]
    export = steps["quantize"]["checkpoint"]
    assert AutoConfig.from_pretrained(export).rope_parameters["factor"] == 16
    assert AutoTokenizer.from_pretrained(export).encode("<kite>") == [SPARE]
    rows = models.token_rows()
    scaled, plain = (
        models.logits(models.load_model(folder), rows).log_softmax(-1)
        for folder in (
            steps["merge"]["checkpoint"],
            run_step("merge", base, project.folder, adapter=run, ignore="rope_scaling").path,
        )
    )
    assert (scaled.exp() * (scaled - plain)).sum(-1).mean() > 0.01, "the gate could tell them apart"
