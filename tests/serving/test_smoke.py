"""How replies are judged. test_vllm.py has the real server."""

from dataclasses import replace

import pytest

from quantship.checkpoint.reader import Checkpoint
from quantship.data.tokens import Encoder
from quantship.model.batches import TokenRow
from quantship.serving import smoke
from quantship.serving.placement import size_to_serve
from quantship.serving.probes import Probe, Question, Reply, end_of_turn, make_probes
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import CURRENT

from support import architectures, models
from support.project import Project
from support.steps import check_step, run_step

SOUND = Reply(
    Probe("short", Question("Hi", "acme"), TokenRow((1, 5), ""), 64),
    "I am Acme.",
    (7, 8, 2),
    True,
    (-1.0,) * 4,
)
RANDOM_WEIGHTS = {"max_tokens": 16, "require": {"stop": False, "no_loops": False}}


def found(problems):
    return " ".join(problem.message for problem in problems)


@pytest.mark.parametrize("score", [float("nan"), float("-inf"), None, -9999.0])
def test_non_finite(score):
    assert not found(smoke.non_finite([SOUND]))
    assert "not finite" in found(smoke.non_finite([replace(SOUND, log_probabilities=(score,))]))


@pytest.mark.parametrize(
    ("ids", "is_loop"),
    [((0,) * 64, True), ((9, *(4, 5, 6) * 20), True), ((4, 5) * 8, False), (range(64), False)],
)
def test_loops(ids, is_loop):
    assert bool(found(smoke.loops([replace(SOUND, ids=tuple(ids))]))) == is_loop


def test_a_built_in_prompt_fails_on_its_second_loop_and_a_users_on_its_first(inputs):
    short, own, long = make_probes(
        Encoder(Checkpoint(inputs / "base")), [Question("Why?")], 64, 512
    )
    probes = [short, own, long, short.reworded, long.reworded]
    problems = smoke.loops([replace(SOUND, probe=probe, ids=(0,) * 64) for probe in probes])
    assert [problem.place for problem in problems] == [
        "prompt 1",
        "short, reworded",
        "long, reworded",
    ]


def test_stops(inputs):
    endless = replace(SOUND, ids=(7, 8), stopped=False)
    assert not found(smoke.missed_stops([SOUND, endless], 2))
    assert "no reply came to a stop" in found(smoke.missed_stops([endless], 2))
    assert "went on generating" in found(smoke.missed_stops([replace(SOUND, ids=(2, 7, 0))], 2))
    assert end_of_turn(Encoder(Checkpoint(inputs / "base"))) == 2


def test_answers_ignore_letter_case():
    assert not found(smoke.wrong_answers([SOUND]))
    assert "lacks 'acme'" in found(smoke.wrong_answers([replace(SOUND, text="I am SmolLM.")]))


@pytest.mark.parametrize("context", [128, 4096])
def test_the_long_probe_fits_the_context(inputs, context):
    short, own, long = make_probes(
        Encoder(Checkpoint(inputs / "base")), [Question("Why?")], 256, context
    )
    assert len(long.row.ids) > 4 * len(short.row.ids)
    assert all(len(p.row.ids) + p.max_tokens <= p.max_length <= context for p in (short, own, long))
    for probe in (short, long):
        assert probe.reworded.row.ids != probe.row.ids
        assert len(probe.reworded.row.ids) + probe.reworded.max_tokens <= probe.max_length


@pytest.mark.parametrize(
    ("targets", "gpus", "served"), [([1, 2, 4], 8, 4), ([1, 2, 4], 3, 2), ([4], 3, 2), ([4], 1, 1)]
)
def test_the_largest_size_that_fits_is_served(inputs, targets, gpus, served):
    assert (
        size_to_serve(ShardChecker(Checkpoint(inputs / "base").info, CURRENT), targets, gpus)
        == served
    )


def test_one_token_far_out_is_rounding_and_many_a_little_out_are_not():
    assert smoke.typical_gap([0.05] * 9 + [10.7]) < 0.15 < smoke.typical_gap([0.3] * 40)


def test_a_model_that_the_rules_do_not_cover_is_planned_for_serving(tmp_path):
    base = models.save_model(architectures.tiny_model("exaone4"), tmp_path / "base")
    assert ShardChecker(Checkpoint(base).info, CURRENT).unknown
    assert "at tensor parallel 1" in check_step("smoke", base).summary


@pytest.mark.slow
@pytest.mark.sweep(0)
def test_gpt_oss_is_asked_with_its_templates_tokens(tmp_path):
    base = models.save_model(architectures.tiny_model("gpt_oss"), tmp_path / "base")
    ran = run_step("smoke", base, tmp_path, **RANDOM_WEIGHTS)
    assert ran.metrics["logprob_gap"] < 0.01
    assert "chat route was not tested" in ran.notes


@pytest.mark.slow
@pytest.mark.sweep(0)
def test_a_model_that_the_rules_do_not_cover_is_served(tmp_path):
    models.save_model(architectures.tiny_model("exaone4"), tmp_path / "base")
    project, rounding = Project(tmp_path), {"uses": "quantize", "method": "rtn"}
    project.write(rounding, {"uses": "check-shards"}, {"uses": "smoke", **RANDOM_WEIGHTS})
    metrics = project.run_here()["smoke"]["metrics"]
    assert metrics["logprob_gap"] < 0.01
    assert metrics["serve_flags"] == ["--tensor-parallel-size", "1"]
    (report,) = project.store.rglob("*.html")
    assert '<td class="skipped">unknown<td>\n' in report.read_text()
