"""Output folders, laid out as each trainer leaves them."""

import json
import shutil

import pytest
import torch
import transformers
from bitsandbytes import functional as bnb

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import RefusedError
from quantship.lora.adapter import find_adapter
from quantship.lora.bases import find_base
from quantship.lora.qlora import as_trained
from quantship.lora.trainers.entry import QLoraConfig

from support import models
from support.merging import assert_close, load_strictly
from support.steps import check_step, run_step


@pytest.fixture
def lay_out(inputs, tmp_path):
    def lay_out(*folders):
        for name in folders:
            folder = shutil.copytree(
                inputs / "adapter", tmp_path / "run" / name, dirs_exist_ok=True
            )
            if "checkpoint-" in name:
                checkpoint = folder.parent if folder.name == "default" else folder
                (checkpoint / "trainer_state.json").write_text("{}")
        return tmp_path / "run"

    return lay_out


def test_the_real_trainers_newest_checkpoint(inputs, tmp_path):
    live = models.random_adapter(models.load_model(inputs / "base"))
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=10, save_steps=2, report_to=[], use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in models.token_rows(length=8)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs / "base")
    transformers.Trainer(live, arguments, train_dataset=rows, processing_class=tokenizer).train()
    metrics = run_step("merge", inputs / "base", tmp_path, adapter=tmp_path / "run").metrics
    assert (metrics["adapters"], metrics["tokenizer"]) == (["checkpoint-10"], "base")


@pytest.mark.parametrize(
    "folders",
    [
        ["checkpoint-100", "checkpoint-99", "checkpoint-200-merged"],
        [".", "checkpoint-50"],
        ["pissa_converted", ".", "pissa_init", "pissa_backup", "checkpoint-50"],
        ["v10-20250102-120000/checkpoint-5", "v9-20250101-120000/checkpoint-900"],
        ["qwen-7b/v0-20240101-120000/checkpoint-20/default"],
        ["global_step_10/lora_adapter", "global_step_9/lora_adapter"],
    ],
    ids=["trl", "llama-factory", "pissa", "ms-swift 3", "ms-swift 2", "verl's SFT"],
)
def test_the_first_listed_folder_is_the_one_to_merge(lay_out, folders):
    run = lay_out(*folders)
    assert find_adapter(run).folder == run / folders[0]


def test_a_resumed_run_outranks_its_earlier_final_save(lay_out):
    run = lay_out(".", "checkpoint-50", "checkpoint-80")
    (run / "trainer_state.json").write_text('{"global_step": 50}')
    assert find_adapter(run).folder.name == "checkpoint-80"


@pytest.mark.parametrize(
    "unfinished",
    [
        lambda folder: (folder / "trainer_state.json").unlink(),
        lambda folder: (folder / "adapter_config.json").unlink(),
        lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"\0" * 5),
    ],
)
def test_a_checkpoint_still_being_written_is_passed_over_aloud(inputs, lay_out, unfinished):
    run = lay_out("checkpoint-10", "checkpoint-20")
    unfinished(run / "checkpoint-20")
    checked = check_step("merge", inputs / "base", adapter=run)
    assert checked.options.adapter[0].path.name == "checkpoint-10"
    assert "checkpoint-20" in checked.warnings[0]


def test_a_config_that_was_written_before_training_is_no_save(lay_out):
    run = lay_out(".", "checkpoint-50")
    (run / "adapter_model.safetensors").unlink()
    found = find_adapter(run)
    assert (found.folder.name, found.passed_over) == ("checkpoint-50", ())


def test_an_unconverted_pissa_run_is_refused(lay_out):
    with pytest.raises(RefusedError, match="no pissa_converted"):
        find_adapter(lay_out(".", "pissa_init"))


COMMIT = "0123456789" * 4


@pytest.mark.parametrize(
    ("recorded", "arguments", "found"),
    [
        ("owner/name", {}, "owner/name"),
        (
            f"/home/x/.cache/huggingface/hub/models--owner--a-b/snapshots/{COMMIT}",
            {},
            f"owner/a-b@{COMMIT}",
        ),
        ("/root/.cache/modelscope/hub/models/Qwen/Qwen2___5-7B", {}, "Qwen/Qwen2.5-7B"),
        ("/mnt/gone/model", {"model": "owner/name"}, "owner/name"),
        ("C:\\Users\\me\\models\\beside\\", {}, "beside"),
        ("./beside", {}, "beside"),
        ("/mnt/gone/model", {}, None),
    ],
)
def test_finding_the_base(inputs, lay_out, tmp_path, recorded, arguments, found):
    adapter = lay_out("checkpoint-1") / "checkpoint-1"
    beside = shutil.copytree(inputs / "base", tmp_path / "beside")
    models.edit_json(adapter / "adapter_config.json", base_model_name_or_path=recorded)
    (adapter.parent / "args.json").write_text(json.dumps(arguments))
    if found:
        assert find_base(adapter, tmp_path) == (str(beside) if found == "beside" else found)
    else:
        with pytest.raises(RefusedError, match="/mnt/gone/model, is not on this machine"):
            find_base(adapter, tmp_path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: setattr(t, "chat_template", "{{ messages[0].content }}"), "chat template"),
        (lambda t: t.add_tokens(["<tool>"]), "added tokens"),
        (lambda t: setattr(t, "eos_token", "<|pad|>"), "special tokens"),
    ],
)
def test_the_adapters_tokenizer_is_taken_when_it_changed(project, tmp_path, change, reason):
    base, adapter, tokenizer = (
        project.folder / "base",
        project.folder / "adapter",
        models.make_tokenizer(),
    )
    (base / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}')  # would go stale
    change(tokenizer)
    tokenizer.save_pretrained(adapter)
    ran = run_step("merge", base, tmp_path, adapter=adapter)
    assert f"taken, for its {reason}." in ran.notes
    loaded = transformers.AutoTokenizer.from_pretrained(ran.path)
    for attribute in ("chat_template", "eos_token", "added_tokens_encoder"):
        assert getattr(loaded, attribute) == getattr(tokenizer, attribute)


NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
FP4 = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}


@pytest.mark.parametrize(
    ("file", "text", "loaded_as", "options"),
    [
        ("args.json", json.dumps({"quant_method": "bnb", "quant_bits": 4, **NF4}), NF4, {}),
        ("sft_args.json", json.dumps({"quantization_bit": 4, **FP4}), FP4, {}),
        ("training_args.yaml", "quantization_bit: 4\nquantization_method: bnb\n", NF4, {}),
        ("checkpoint-1/README.md", "- load_in_4bit: True\n- bnb_4bit_quant_type: nf4\n", NF4, {}),
        ("training_args.yaml", "load_in_4bit: true\n", NF4, {}),
        ("run_args.json", json.dumps({"bnb_config": {"load_in_4bit": True, **FP4}}), FP4, {}),
        ("kites.yaml", "finetuning_type: lora\nquantization_bit: 4\n", NF4, {}),
        ("kites.yml", "base_model: base\nadapter: qlora\nload_in_4bit: true\n", NF4, {}),
        ("notes.txt", "", FP4, {"base_quantization": "fp4", "double_quantization": False}),
    ],
    ids=[
        "ms-swift 3",
        "ms-swift 2",
        "llama-factory",
        "old peft",
        "a script",
        "a script's group",
        "copied llama-factory",
        "copied axolotl",
        "by hand",
    ],
)
def test_qlora_is_merged_onto_the_weights_that_training_saw(
    tmp_path, file, text, loaded_as, options
):
    base, run = models.save_model(models.make_model(), tmp_path / "base"), tmp_path / "run"
    model = models.load_4_bit(base, **loaded_as)
    before, live = models.logits(model), models.random_adapter(model, size=0.01)
    live.save_pretrained(run / "checkpoint-1")
    (run / file).write_text(text)

    ran = run_step("merge", base, tmp_path, adapter=run, **options)
    assert f"rounded to {loaded_as['bnb_4bit_quant_type']}" in ran.metrics["merged_onto"]
    assert_close(models.logits(load_strictly(ran.path)), models.logits(live), before)

    plain = run_step("merge", base, tmp_path, adapter=run, base_quantization="none")
    assert plain.metrics["merged_onto"] == "the base as stored"
    with pytest.raises(AssertionError):
        assert_close(models.logits(load_strictly(plain.path)), models.logits(live), before)


@pytest.mark.parametrize("skipped", [None, ["lm_head", "model.layers.0.mlp", "o_proj"], ["o_proj"]])
def test_qlora_is_read_from_the_config_of_the_model_as_it_was_loaded(tmp_path, skipped):
    base, run = models.save_model(models.make_model(), tmp_path / "base"), tmp_path / "run"
    model = models.load_4_bit(base, **NF4, llm_int8_skip_modules=skipped)
    model.config.save_pretrained(run)
    before, live = models.logits(model), models.random_adapter(model, size=0.01)
    live.save_pretrained(run / "checkpoint-1")
    ran = run_step("merge", base, tmp_path, adapter=run)
    assert_close(models.logits(load_strictly(ran.path)), models.logits(live), before)


def test_a_scripts_own_arguments_give_the_base_and_rope_scaling(inputs, lay_out, tmp_path):
    run = lay_out(".")
    models.edit_json(run / "adapter_config.json", base_model_name_or_path=None)
    scaling = {"rope_type": "linear", "factor": 2.0}
    arguments = {"model_name_or_path": "owner/name", "rope_scaling": scaling}
    (run / "hparams.json").write_text(json.dumps({"model_args": arguments}))
    checked = check_step("merge", inputs / "base", adapter=run)
    assert scaling.items() <= checked.model.config["rope_parameters"].items()
    assert "in hparams.json" in " ".join(checked.details)
    assert find_base(run, tmp_path) == "owner/name"


def test_rounding_to_int8_is_that_of_bitsandbytes(inputs):
    base, name = Checkpoint(inputs / "base").dense(), "model.layers.0.mlp.up_proj.weight"
    codes, absmax, _ = bnb.int8_vectorwise_quant(base.load(name))
    ours = as_trained(base, QLoraConfig("int8")).load(name)
    theirs = bnb.int8_vectorwise_dequant(codes, absmax)
    assert torch.isclose(ours, theirs, atol=1e-6).float().mean() > 0.97
    assert ((ours - theirs).abs() <= absmax[:, None] / 126).all()  # it scales in float16 on a CPU


@pytest.mark.parametrize(
    ("file", "record"),
    [
        ("args.json", {"quant_method": "hqq", "quant_bits": 4}),
        ("config.json", {"quantization_config": {"quant_method": "torchao"}}),
    ],
)
def test_a_rounding_that_we_cannot_repeat_is_refused(inputs, lay_out, file, record):
    run = lay_out("checkpoint-1")
    (run / file).write_text(json.dumps(record))
    with pytest.raises(RefusedError, match="base_quantization: none"):
        check_step("merge", inputs / "base", adapter=run)
