"""`average_bits`, from the plan to the published report."""

import json
import re
import shutil

import pytest
import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import FailedError, RefusedError
from quantship.quantization import mixing
from quantship.quantization.sensitivity import Meter
from quantship.serving.advice import problems_at
from quantship.serving.rules import ShardChecker
from quantship.steps.common.mixing import plan_budget
from quantship.steps.common.options import Target

from support import architectures, models, pages, survey, vision
from support.project import MERGE, PUBLISH
from support.schemes import describe_quantized
from support.steps import check_step, run_step

FEW = {"method": "rtn", "group_size": 64, "symmetric": True}  # seven candidates
TOUCHY, IDLE = "model.layers.0.self_attn.o_proj", "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A model in which one layer's errors matter far more than others', and one's far less."""
    folder, model = tmp_path_factory.mktemp("uneven"), models.make_model()
    model.get_submodule(TOUCHY).weight.data[:, ::32] *= 20
    model.get_submodule("model.layers.0.self_attn.v_proj").weight.data[::32] /= 20
    model.get_submodule(IDLE).weight.data *= 0.02
    rows = models.write_ids(folder / "rows", models.token_rows(16, 32))
    return models.save_model(model, folder / "base"), {"calibration": str(rows)}


def budget_for(folder, bits=5, target=None, *family):
    info = Checkpoint(folder).info
    return plan_budget(
        info, describe_quantized(info, "W8A8"), Target(**target or {}), bits, *family
    )


def offered(budget, ending):
    return [c.scheme for c in next(u for u in budget.units if u.name.endswith(ending)).candidates]


def kl(ran, work, **rows):
    data = models.write_ids(work / "heldout", models.token_rows(16, 32, seed=1, **rows))
    return run_step("evaluate", ran, work, data=data, require=survey.NO_LIMITS).metrics["kl"]


def test_bits_go_where_they_help_and_beat_one_scheme_of_the_same_size(uneven, tmp_path):
    base, options = uneven[0], uneven[1] | {"effort": "fast", "group_size": 64, "symmetric": True}
    mixed = run_step("quantize", base, tmp_path, average_bits=4.25, **options)
    uniform = run_step("quantize", base, tmp_path, scheme="W4A16", **options)
    mix, written = mixed.metrics["mix"], Checkpoint(mixed.path).info
    assert 4.2 < mixed.metrics["average_bits"] <= 4.25
    assert written.size <= Checkpoint(uniform.path).info.size
    assert written.packed[TOUCHY].scheme.bits > 4
    assert written.packed[IDLE].scheme.bits == 2
    assert mix["units"][IDLE] | {"cost": 0, "uniform_cost": 0} == {
        "scheme": "int2 in groups of 64",
        "bits": 2.25,
        "bytes": 128 * 256 * 2.25 / 8,
        "cost": 0,
        "uniform_cost": 0,
    }
    ours, theirs = kl(mixed, tmp_path), kl(uniform, tmp_path)
    assert ours < 0.6 * theirs
    assert mix["uniform"]["scheme"] == "int4 in groups of 64"
    assert 0.5 < mix["cost"] / ours < 2
    assert "with Humming" in mixed.notes
    assert "transformers" not in mixed.notes


def test_only_schemes_that_load_at_every_size_are_offered(tmp_path):
    base = models.save_model(models.make_model(intermediate_size=192), tmp_path)
    target = {"tensor_parallel": [1, 2]}
    whole, split = budget_for(base), budget_for(base, 5, target)
    assert {s.group_size for s in offered(whole, "down_proj")} == {-1, 16, 32, 64}
    assert {s.group_size for s in offered(split, "down_proj")} == {-1, 16, 32}
    assert {s.group_size for s in offered(split, "qkv_proj")} == {-1, 16, 32, 64, 128}
    assert {s.bits for s in offered(split, "qkv_proj")} == set(range(2, 9))
    for turn in range(0, 53, 4):
        mix = [u.candidates[(turn + 7 * n) % len(u.candidates)] for n, u in enumerate(split.units)]
        assert not problems_at(ShardChecker(split.layout(mix), Target().rules), [1, 2])
    assert whole.facts != split.facts, "the key must tell them apart"


@pytest.mark.parametrize(
    ("target", "scheme", "presets"),
    [
        ({"vllm": "0.6"}, None, {"W4A16", "W8A16"}),
        ({}, "W4A16", {"W4A16", "W8A16"}),
        ({}, "NVFP4", {"NVFP4", "FP8_DYNAMIC"}),
        ({}, "NVFP4A16", {"NVFP4A16", "W8A16"}),
        ({"gpu": "h100"}, "FP8_DYNAMIC", {"W4A16", "FP8_DYNAMIC"}),
    ],
)
def test_the_scheme_and_the_target_decide_the_family(uneven, target, scheme, presets):
    budget = budget_for(uneven[0], 5, target, scheme)
    assert {each.preset for each in offered(budget, "qkv_proj")} == presets


def test_zero_points_are_offered_only_on_request(uneven):
    def kinds(**options):
        settled = check_step("quantize", uneven[0], average_bits=5, **uneven[1] | options).options
        budget = budget_for(uneven[0], 5, None, None, None, settled.symmetric)
        return {(s.type, s.symmetric) for s in offered(budget, "qkv_proj")}

    assert kinds() == {("int", True), ("float", True)}
    assert kinds(symmetric=False) == {("int", True), ("int", False), ("float", True)}


def test_the_gpu_decides_what_runs_and_whether_inputs_are_rounded(uneven):
    on = lambda gpu: budget_for(uneven[0], 5, {"gpu": gpu}, "NVFP4").units[0].candidates  # noqa: E731
    assert [bool(each.inputs) for each in (*on("a100"), *on("h100"), *on("b200"))] == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]
    blackwell = budget_for(uneven[0], 4.5, {"gpu": "b200"}, "W8A8")
    assert {each.preset for each in offered(blackwell, "qkv_proj")} == {"W4A16"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"average_bits": 2.1}, r"below the smallest .* from 2\.112 to 8\.5\."),
        ({"average_bits": 8.4, "group_size": 64}, r"above the largest .* from 2\.25 to 8\.25\."),
        ({"average_bits": 4.4, "scheme": "NVFP4"}, r"from 4\.5 to 8\.112\. Without `scheme`"),
    ],
)
def test_a_budget_out_of_reach_is_refused_with_a_range_whose_ends_work(uneven, options, said):
    with pytest.raises(RefusedError) as raised:
        check_step("quantize", uneven[0], **uneven[1] | options)
    [problem] = raised.value.problems
    assert problem.option == ("average_bits",)
    assert re.search(said, f"{problem.message} {problem.remedy}"), problem
    for end in re.search(r"from ([\d.]+) to ([\d.]*\d)", problem.remedy).groups():
        check_step("quantize", uneven[0], **uneven[1] | options | {"average_bits": float(end)})


def test_a_unit_that_no_scheme_serves_is_named(uneven, tmp_path):
    base = models.save_model(models.make_model("qwen3_moe", moe_intermediate_size=40), tmp_path)
    with pytest.raises(RefusedError, match=r"layers\.0\.mlp\.experts: no scheme serves it"):
        check_step("quantize", base, average_bits=4.5, **uneven[1])


def test_the_stand_in_has_the_budgets_size_and_every_kind_of_scheme(uneven):
    for bits, scheme, kinds in ((4.4, "FP8_DYNAMIC", 2), (4.15, "FP8_DYNAMIC", 1), (4.3, None, 2)):
        budget = budget_for(uneven[0], bits, None, scheme)
        planned = budget.stand_in
        assert len({packing.scheme.type for packing in planned.packings}) == kinds
        stored = (t for n, t in planned.tensors.items() if "_proj" in n and len(t.shape) == 2)
        assert 0.98 * budget.room < sum(tensor.size for tensor in stored) <= budget.room


def test_skip_and_overrides_are_honoured_and_overrides_count_toward_the_budget(uneven, tmp_path):
    overrides = [{"match": "layers.1.mlp.down_proj", "scheme": "FP8_DYNAMIC"}]
    options = uneven[1] | FEW | {"overrides": overrides, "skip": "layers.0.self_attn.o_proj"}
    ran = run_step("quantize", uneven[0], tmp_path, average_bits=4.5, **options)
    written = Checkpoint(ran.path).info
    assert TOUCHY not in written.packed
    assert written.packed[IDLE].scheme.preset == "FP8_DYNAMIC"
    parts = [written.tensors[f"{m}.{part}"] for m, p in written.packed.items() for part in p.parts]
    size = sum(part.size for part in parts if len(part.shape) == 2)
    weights = sum(packing.shape[0] * packing.shape[1] for packing in written.packed.values())
    assert 4.4 < 8 * size / weights == ran.metrics["average_bits"] <= 4.5


def test_a_resumed_run_keeps_its_choice_unless_the_record_is_damaged(uneven, tmp_path, monkeypatch):
    options = uneven[1] | FEW | {"average_bits": 4, "journal": tmp_path / "journal"}
    measured, costs = [], Meter.costs
    monkeypatch.setattr(Meter, "costs", lambda *given: measured.append(1) or costs(*given))
    first, again = (run_step("quantize", uneven[0], tmp_path, **options) for _ in range(2))
    assert (len(measured), again.metrics["mix"]) == (1, first.metrics["mix"])
    record = json.loads((file := tmp_path / "journal" / mixing.RECORD).read_text())
    record["costs"][IDLE][0] = 1e9
    file.write_text(json.dumps(record))
    assert run_step("quantize", uneven[0], tmp_path, **options).weights == first.weights
    run_step("quantize", uneven[0], tmp_path, **options | {"group_size": 32})
    assert len(measured) == 3


def test_a_weight_that_is_not_finite_is_named(uneven, tmp_path):
    base = shutil.copytree(uneven[0], tmp_path / "base")
    models.edit_tensors(
        base / "model.safetensors", lambda t: t[f"{IDLE}.weight"][3].fill_(torch.nan)
    )
    with pytest.raises(RefusedError, match=rf"{IDLE}: its weight holds NaN"):
        run_step("quantize", base, tmp_path, average_bits=4, **uneven[1])
    base = models.save_model(models.blown_up_by(7), tmp_path / "blown", torch.bfloat16)
    rows = str(models.write_ids(tmp_path / "rows", torch.arange(20)[None]))
    with pytest.raises(FailedError, match="gradients overflow"):
        run_step("quantize", base, tmp_path, average_bits=4, calibration=rows, **FEW)


def test_later_steps_and_both_reports_have_the_real_mix(project):
    quantize = {"uses": "quantize", "average_bits": 5, "calibration": "calibration.jsonl", **FEW}
    evaluate = {"uses": "evaluate", "data": "heldout.jsonl", "require": survey.NO_LIMITS}
    later = ({"uses": "align"}, {"uses": "check-shards"}, evaluate, PUBLISH)
    project.write(MERGE, quantize, *later, target={"tensor_parallel": [2], "gpu": "h100"})
    steps = project.run_here()
    mix, version = (
        steps["quantize"]["metrics"]["mix"],
        project.folder / steps["publish"]["checkpoint"],
    )
    published = Checkpoint(version).info
    assert project.weights(steps["publish"]) == project.weights(steps["quantize"])
    assert published.packed[IDLE].scheme.label == mix["units"][IDLE]["scheme"]
    for file in (*project.store.glob("runs/*/report.html"), version / "report.html"):
        text, unit = pages.report(file).text, mix["units"][IDLE]
        assert f"this mix's KL is estimated at {mix['cost']:.3g}" in text
        assert f"1 mlp.down_proj {unit['scheme']} {unit['bits']:.2f}" in text
        assert "times the median unit's" in text
        assert re.search(r"On the H100 check-shards .*runs natively .* 2 fits", text)
    assert {step["status"] for step in project.run_here().values()} == {"cached"}


@pytest.mark.slow
def test_every_worker_solves_the_mix_that_one_would(uneven, tmp_path):
    options = uneven[1] | {"average_bits": 4.5, "effort": "fast", "group_size": 64}
    options["symmetric"] = False
    one, two = (run_step("quantize", uneven[0], tmp_path, workers=n, **options) for n in (1, 2))
    assert "a mix that has zero points" in two.notes
    assert Checkpoint(one.path).info.packed == Checkpoint(two.path).info.packed
    assert kl(two, tmp_path) == pytest.approx(kl(one, tmp_path), rel=0.15)


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "awq"},
        {"effort": "max"},
        {"scheme": "NVFP4", "kv_cache": "fp8"},
        {"scheme": "W8A8"},
    ],
    ids=str,
)
def test_a_mixtures_experts_take_a_scheme_for_each_block(options, uneven, tmp_path):
    model = models.make_model("qwen3_moe", num_experts_per_tok=4)
    model.model.layers[0].mlp.experts.down_proj.data *= 8
    model.model.layers[1].mlp.experts.down_proj.data *= 0.02
    base = models.save_model(model, tmp_path / "base", torch.bfloat16)
    ran = run_step("quantize", base, tmp_path, average_bits=6.4, **uneven[1] | options)
    written = Checkpoint(ran.path).info
    first, second = (written.packed[f"model.layers.{n}.mlp.experts.3.up_proj"] for n in (0, 1))
    assert first.scheme.bits > second.scheme.bits
    is_fp4 = options.get("scheme") == "NVFP4"
    assert ("wrong weights" if is_fp4 else "schemes differ from block to block") in ran.notes
    assert not problems_at(ShardChecker(written, Target().rules), [1])
    assert kl(ran, tmp_path) < 0.1


@pytest.mark.slow
@pytest.mark.sweep(3)
@pytest.mark.parametrize("model_type", [*architectures.LISTED, "gpt2", "phi3", "mixtral"])
def test_every_type_of_model_is_measured(model_type, tmp_path):
    base = models.save_model(
        architectures.tiny_model(model_type), tmp_path / "base", torch.bfloat16
    )
    rows = models.token_rows(8, 32, vocabulary=40).tolist()
    rows = models.write_rows(tmp_path / "rows", [{"input_ids": r[n:]} for n, r in enumerate(rows)])
    options = FEW | {"group_size": 32, "calibration": str(rows)}
    mix = run_step("quantize", base, tmp_path, average_bits=5.5, **options).metrics["mix"]
    assert all(unit["cost"] > 0 for unit in mix["units"].values())
    assert mix["cost"] <= mix["uniform"]["cost"]


@pytest.mark.slow
def test_rows_with_images_are_measured_too(tmp_path):
    base, rows = vision.qwen_vl("qwen2_vl", tmp_path / "base"), vision.image_rows(tmp_path / "data")
    options = FEW | {"group_size": 32, "calibration": str(rows)}
    metrics = run_step("quantize", base, tmp_path, average_bits=5, **options).metrics
    assert metrics["mix"]["tokens"] == metrics["calibration_tokens"]
    assert 0 < metrics["mix"]["cost"] < 0.2
