"""The tokens, template and stops that training set are the export's."""

import shutil

import pytest
import transformers
from transformers import AutoTokenizer

from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.errors import RefusedError
from quantship.steps.common.options import Target
from quantship.steps.merge import STEP, Merge

from support import models
from support.merging import load_strictly
from support.settings import (
    LINEAR,
    SPARE,
    assert_is_live,
    key_of,
    live_with,
    read,
    recording,
    write,
)
from support.steps import check_step, run_step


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
