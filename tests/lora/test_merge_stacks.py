"""An adapter that was trained on top of another."""

import shutil

import pytest
import yaml

from quantship.errors import RefusedError

from support import models
from support.merging import assert_close, load_strictly
from support.steps import check_step, run_step

# Each replaces what the other left, so their changes cannot just be added up.
OPTIONS = {"use_dora": True, "modules_to_save": ["lm_head"]}


def record(folder, earlier):
    arguments = {"adapter_name_or_path": str(earlier), "create_new_adapter": True}
    (folder / "training_args.yaml").write_text(yaml.safe_dump(arguments))


def train_twice(model, saves, **options):
    first = models.random_adapter(model, **options)
    first.save_pretrained(saves / "sft")
    second = models.random_adapter(first.merge_and_unload(), seed=2, **options)
    second.save_pretrained(saves / "dpo")
    record(saves / "dpo", "saves/sft")
    return models.logits(second)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    base = models.save_model(models.make_model(), folder / "base")
    before = models.logits(models.load_model(base))
    return folder, train_twice(models.load_model(base), folder / "saves", **OPTIONS), before


@pytest.fixture
def work(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "work")


@pytest.fixture
def assert_is_live(trained):
    return lambda ran: assert_close(models.logits(load_strictly(ran.path)), *trained[1:])


def merge(work, *names, model=None, step=run_step, **options):
    where = (work,) if step is run_step else ()
    adapters = [work / "saves" / name for name in names]
    return step("merge", model or work / "base", *where, adapter=adapters, **options)


@pytest.mark.parametrize("names", [["dpo"], ["sft", "dpo"], ["dpo", "sft"]], ids=" ".join)
def test_both_are_merged_once_and_in_order(work, assert_is_live, names):
    assert_is_live(ran := merge(work, *names))
    assert ran.metrics["adapters"] == ["sft", "dpo"]
    checked = merge(work, *names, step=check_step)
    assert "  on top of: sft" in checked.details
    assert checked.inputs["adapter/adapter_model.safetensors"].parent.name == "sft"


@pytest.mark.parametrize("recorded", ["/gone/LLaMA-Factory/saves/sft", "D:\\saves\\sft\\"])
def test_a_path_on_another_machine_is_found_beside_the_run(work, recorded):
    record(work / "saves/dpo", recorded)
    adapters = merge(work, "dpo", step=check_step).options.adapter
    assert [adapter.path.name for adapter in adapters] == ["sft", "dpo"]


def test_one_that_is_not_here_is_refused_by_name_unless_it_is_listed(work, assert_is_live):
    (work / "saves/sft").rename(work / "saves/first")
    with pytest.raises(RefusedError, match="on top of the adapter sft, which is not on this"):
        merge(work, "dpo", step=check_step)
    assert_is_live(merge(work, "first", "dpo"))
    (warning,) = merge(work, "first", "dpo", step=check_step).warnings
    assert "first is taken to be that adapter" in warning


def test_a_listed_copy_is_not_merged_beside_its_original(work, assert_is_live):
    shutil.copytree(work / "saves/sft", work / "saves/copy")
    assert_is_live(merge(work, "copy", "dpo"))


def test_an_earlier_step_may_merge_the_first(work, assert_is_live):
    assert_is_live(ran := merge(work, "dpo", model=merge(work, "sft")))
    assert ran.metrics["adapters"] == ["dpo"]


def test_no_later_step_may_merge_the_first_again(work):
    with pytest.raises(RefusedError, match="an earlier step has merged it"):
        merge(work, "sft", model=merge(work, "dpo"), step=check_step)


def test_a_base_that_may_hold_the_first_is_refused_until_it_is_said_to(work, assert_is_live):
    holding = merge(work, "sft").path
    with pytest.raises(RefusedError, match=r"(?s)may hold that already.*`ignore: \[sft\]`"):
        merge(work, "dpo", model=holding, step=check_step)
    assert_is_live(merge(work, "dpo", model=holding, ignore="sft"))


def test_records_that_go_in_a_circle_are_refused(work):
    record(work / "saves/sft", "saves/dpo")
    with pytest.raises(RefusedError, match="disagree on which was trained on top"):
        merge(work, "sft", "dpo", step=check_step)


def test_the_top_adapters_settings_are_the_models(work):
    lower = {"quantization_bit": 4, "rope_scaling": "linear", "cutoff_len": 2048}
    (work / "saves/sft/training_args.yaml").write_text(yaml.safe_dump(lower))
    assert merge(work, "sft", step=check_step).facts.keys() == {"on_the_fly", "trained config"}
    assert merge(work, "dpo", step=check_step).facts == {"depths": [0, 1]}


def test_a_rounded_base_is_rounded_again_with_the_first_in_it(tmp_path):
    base = models.save_model(models.make_model(), tmp_path / "base")
    model = models.load_4_bit(base, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=False)
    before, live = models.logits(model), train_twice(model, tmp_path / "saves")
    ran = merge(tmp_path, "dpo", base_quantization="nf4", double_quantization=False)
    assert_close(models.logits(load_strictly(ran.path)), live, before)


def test_evaluate_compares_with_both(work):
    rows = models.write_ids(work / "rows.jsonl", models.token_rows())
    limits = dict.fromkeys(["max_base_ratio", "min_retention"]) | {"max_kl": 1e-3}
    metrics = run_step("evaluate", merge(work, "dpo"), work, data=rows, require=limits).metrics
    assert metrics["retention"] == pytest.approx(1, abs=0.01)
