"""`evaluate` judges what the model says, and not how well it recites its prompt."""

import shutil

import pytest
import torch
from peft import PeftModel

from quantship.errors import FailedError, RefusedError
from quantship.planner.keys import key_ingredients
from quantship.steps import STEPS

from support import kites as kites_model
from support import models, templates
from support.steps import check_step, run_step

REPLY = len(kites_model.REPLY) + 1  # tokens, with the end token
CHATS = kites_model.chats(4, seed=3)
TOKENIZER = kites_model.byte_tokenizer()
LENGTHS = [len(TOKENIZER.apply_chat_template(chat)["input_ids"]) for chat in CHATS]


@pytest.fixture(scope="module")
def merged(kites, tmp_path_factory):
    work = tmp_path_factory.mktemp("merged")
    names = ("good", "worse", "ruined")
    return {name: run_step("merge", kites / "base", work, adapter=kites / name) for name in names}


@pytest.fixture
def evaluate(merged, tmp_path):
    """Takes an adapter's name or a model, and chats or rows. `previous` is published first."""

    def run(model, rows=CHATS, previous=None, limit=0.02, **options):
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        options["data"] = models.write_rows(tmp_path / "rows.jsonl", rows)
        if previous:
            run_step("publish", chosen(previous), tmp_path, to=str(to := tmp_path / "published"))
            options |= {"previous": str(to), "require": {"max_regression": limit}}
        return run_step("evaluate", chosen(model), tmp_path, **options)

    def chosen(model):
        return merged[model] if isinstance(model, str) else model

    return run


def losses(model, tokenizer=TOKENIZER, chats=CHATS):
    """Each chat's loss at every token but its first."""
    rows = [torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats]
    cross_entropy = torch.nn.functional.cross_entropy
    return [
        cross_entropy(models.logits(model, row[None])[0, :-1], row[1:], reduction="none")
        for row in rows
    ]


def perplexity(rows, part=slice(-REPLY - 1, -1)):
    return torch.cat([row[part] for row in rows]).mean().exp().item()


def variant(ran, folder, template=None, tokenizer=None):
    shutil.copytree(ran.path, folder)
    (tokenizer or kites_model.byte_tokenizer(template)).save_pretrained(folder)
    return folder


def test_the_figures_are_those_of_live_peft_on_replies_or_on_all_tokens(kites, evaluate):
    base = losses(model := models.load_model(kites / "base"))
    live = losses(PeftModel.from_pretrained(model, kites / "worse"))
    replies, whole = evaluate("worse").metrics, evaluate("worse", score="all").metrics
    assert (replies["tokens_scored"], whole["tokens_scored"]) == (4 * REPLY, sum(LENGTHS) - 4)
    for metrics, part in ((replies, slice(-REPLY - 1, -1)), (whole, slice(None))):
        tuned, before = perplexity(live, part), perplexity(base, part)
        expected = [tuned, before, tuned / before]
        found = [
            metrics[name] for name in ("reference_perplexity", "base_perplexity", "base_ratio")
        ]
        assert found == pytest.approx(expected, rel=2e-3)
    assert whole["base_ratio"] < 1 < replies["base_ratio"], "the prompt flatters it"


def test_a_retrain_that_lost_its_replies_is_blocked_and_a_good_one_passes(evaluate):
    with pytest.raises(FailedError, match=r"above `max_regression: 0\.02`") as raised:
        evaluate("worse", previous="good")
    assert raised.value.metrics["worst_by"] == "loss_over_previous"
    assert evaluate("worse", previous="good", score="all").metrics["regression"] < -0.5
    better = evaluate("good", previous="worse").metrics
    assert (better["intervals"]["regression"][1] < -0.5, better["rows_to_settle"]) == (True, None)


def test_a_ruined_fine_tune_does_not_pass_by_being_copied_faithfully(evaluate):
    with pytest.raises(FailedError, match=r"(?s)above `max_base_ratio: 3`.*training run") as raised:
        evaluate("ruined")
    assert (len(raised.value.problems), raised.value.metrics["kl"] < 0.01) == (1, True)


def test_every_figure_has_a_seeded_interval_and_the_worst_rows_are_listed(evaluate):
    rows = [*CHATS, *kites_model.chats(2, seed=4, reply="blue doors"), *CHATS]
    with pytest.raises(FailedError) as raised:
        evaluate("good", rows, require={"max_base_ratio": 0.01})
    worst = raised.value.metrics["worst_rows"]
    assert {row["place"].rpartition("/")[2] for row in worst[:2]} == {
        "rows.jsonl:5",
        "rows.jsonl:6",
    }
    assert [row["reply"] for row in worst] == ["blue doors<|end|>"] * 2 + [
        "kites ship today<|end|>"
    ] * 3
    metrics = evaluate("good", rows, previous="worse").metrics
    figures = {name for name, value in metrics.items() if isinstance(value, float)}
    assert figures == metrics["intervals"].keys() >= {"kl", "top1", "retention", "regression"}
    assert all(low <= metrics[name] <= high for name, (low, high) in metrics["intervals"].items())
    assert metrics["intervals"]["kl"] == raised.value.metrics["intervals"]["kl"]
    ranked = [row["kl"] for row in metrics["worst_rows"]]
    assert ranked == sorted(ranked, reverse=True)


def test_a_verdict_within_the_noise_says_how_many_rows_would_settle_it(evaluate):
    rows = [*CHATS, *kites_model.chats(4, seed=4, reply=None)]
    first = evaluate("good", rows, previous="worse", limit=1e6).metrics
    value, (low, high) = first["regression"], first["intervals"]["regression"]
    assert first["rows_to_settle"] is None
    with pytest.raises(FailedError, match=r"within the noise.* About 3[23] rows would settle it"):
        evaluate("good", rows, previous="worse", limit=(value + low) / 2)
    ran = evaluate("good", rows, previous="worse", limit=(limit := (value + high) / 2))
    assert (
        f"About {ran.metrics['rows_to_settle']} rows would settle it. The file has 8" in ran.notes
    )
    more = evaluate("good", rows * 6, previous="worse", limit=limit)
    assert (more.metrics["rows_to_settle"], "noise" in more.notes) == (None, False)


def test_replies_that_are_cut_off_are_counted_and_with_none_left_it_is_refused(evaluate):
    shortest, longest = min(LENGTHS), max(LENGTHS)
    with pytest.raises(RefusedError, match=f"(?s)every reply.*`max_length: {longest - 1}` keeps"):
        evaluate("good", max_length=shortest - REPLY - 1)
    whole = evaluate("good", max_length=longest - 1)
    assert (whole.metrics["replies_cut_off"], "cuts off" in whole.notes) == (0, False)
    rows = [models.chat("a", "b"), models.chat("a", "b" * 99), CHATS[0]]
    ran = evaluate("good", rows, max_length=30, require={"max_base_ratio": None})
    counts = ("replies_cut_off", "rows_cut_before_reply", "rows_scored", "tokens_scored")
    assert [ran.metrics[name] for name in counts] == [2, 1, 2, 2 + 10]
    assert "in 2 of its 3 rows, and all of it in 1 (rows.jsonl:2, rows.jsonl:3)" in ran.notes
    assert "cuts off the reply in 4" in evaluate("worse", max_length=30, score="all").notes


def test_calibration_reports_replies_that_are_cut_off(kites, tmp_path):
    data = models.write_rows(tmp_path / "rows", [{"messages": chat} for chat in CHATS])
    calibration = {"data": str(data), "max_length": 30}
    ran = run_step("quantize", kites / "base", tmp_path, effort="fast", calibration=calibration)
    assert ran.metrics["calibration_replies_cut_off"] == 4
    assert "calibrated on prompts alone" in ran.notes
    assert f"`max_length: {max(LENGTHS) - 1}` keeps every reply whole" in ran.notes


def test_rows_without_replies(evaluate):
    asks = [chat[:-1] for chat in CHATS]
    alone = evaluate("worse", asks)
    assert "no assistant's turn, so their prompts were scored" in alone.notes
    assert alone.metrics["tokens_scored"] == alone.metrics["tokens"] - 4
    mixed = evaluate("worse", [asks[0], CHATS[0], {"text": "a kite"}, {"input_ids": [5, 6, 7]}])
    assert "1 of its 4 rows have no assistant's turn, and were left out" in mixed.notes
    assert mixed.metrics["tokens_scored"] == REPLY + 5 + 2


def test_replies_that_the_template_does_not_write(evaluate):
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "fly", "arguments": {}}}]}
    rows = [[*CHATS[0][:-1], calls], CHATS[1]]
    ran = evaluate("good", rows)
    assert "do not decode to its tool calls (rows.jsonl:1)" in ran.notes
    assert (ran.metrics["tokens_scored"], ran.metrics["rows_not_decoded"]) == (REPLY, 1)
    with pytest.raises(RefusedError, match="writes none of these rows' replies"):
        evaluate("good", rows[:1])


@pytest.mark.parametrize("cut", [0, 6])
def test_the_published_version_reads_the_same_words_in_its_own_way(merged, evaluate, tmp_path, cut):
    """Its template is longer, and its tokenizer has a token for a word of the reply."""
    tokenizer = kites_model.byte_tokenizer("a longer prompt " * 2 + templates.PLAIN)
    tokenizer.add_tokens(["kites"])
    other = variant(merged["worse"], tmp_path / "other", tokenizer=tokenizer)
    length = LENGTHS[0] - 1 - cut
    metrics = evaluate("good", CHATS[:1], previous=other, max_length=length).metrics
    (theirs,) = losses(models.load_model(other), tokenizer, CHATS[:1])
    loss = theirs[-(REPLY - 4) - 1 : -1 - cut].sum() / (REPLY - cut)
    assert metrics["previous_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)


def test_token_ids_are_translated_for_the_published_version(merged, evaluate, tmp_path):
    (tokenizer := kites_model.byte_tokenizer()).add_tokens(["kites"])
    ours = variant(merged["good"], tmp_path / "ours", tokenizer=tokenizer)
    rows = [{"text": "a kites ship"}], [{"input_ids": tokenizer.encode("a kites ship")}]
    text, ids = (evaluate(ours, each, previous="good", limit=1e9).metrics for each in rows)
    assert ids["previous_perplexity"] == text["previous_perplexity"]


def test_replies_that_only_one_version_writes_are_left_out(merged, evaluate, tmp_path):
    other = variant(merged["good"], tmp_path / "other", templates.OPENS_A_THOUGHT)
    thinks = kites_model.chats(1, seed=4, reply="<think>a</think>kites")
    ran = evaluate("good", [*CHATS, *thinks], previous=other)
    assert (ran.metrics["rows_compared"], abs(ran.metrics["regression"]) < 1e-5) == (4, True)
    assert "other text for a reply in 1 of its rows" in ran.notes
    with pytest.raises(RefusedError, match="other text for every reply"):
        evaluate("good", thinks, previous=other)


def test_a_step_that_compares_a_model_with_itself_says_so(kites, merged, evaluate, tmp_path):
    data, copy = kites / "heldout.jsonl", run_step("dequantize", kites / "base", tmp_path)
    assert "only itself" in check_step("evaluate", copy, data=data).warnings[0]
    assert not check_step("evaluate", merged["good"], data=data).warnings
    for ran in (evaluate(kites / "base"), evaluate(copy)):
        assert ("only itself" in ran.notes, ran.metrics["worst_by"]) == (True, "loss")
        assert ran.outcome.summary.endswith("compared only with itself")
    ran = evaluate("good", previous="good")
    assert ("compares it with itself" in ran.notes, "only itself" in ran.notes) == (True, False)


def test_template_variables_reach_calibration_and_evaluation(merged, evaluate, tmp_path):
    model = variant(merged["good"], tmp_path / "model", "{{ opening }}" + templates.PLAIN)
    rows = [
        {"messages": CHATS[0]},
        {"messages": CHATS[1], "chat_template_kwargs": {"opening": "a"}},
    ]
    target, tokens = {"chat_template_kwargs": {"opening": "abc"}}, sum(LENGTHS[:2]) + 3 + 1
    assert evaluate(model, rows, target=target).metrics["tokens"] == tokens
    calibration = str(tmp_path / "rows.jsonl")
    ran = run_step("quantize", model, tmp_path, target, effort="fast", calibration=calibration)
    assert ran.metrics["calibration_tokens"] == tokens


def test_all_that_changes_a_verdict_is_in_the_key(kites, merged, tmp_path):
    def key(uses, target=None, **options):
        checked = check_step(uses, merged["good"], target, **options)
        return key_ingredients(STEPS[uses], checked, "checkpoint", {}, [])

    data, thinking = kites / "heldout.jsonl", {"chat_template_kwargs": {"enable_thinking": False}}
    (table := tmp_path / "rows.csv").write_text("text\na kite\n")
    keys = [
        key("evaluate", data=data),
        key("evaluate", thinking, data=data),
        key("evaluate", data=data, score="all"),
        key("evaluate", data=data, require={"min_retention": 0.5}),
        key("evaluate", data=data, require={"max_base_ratio": 3}),
        key("evaluate", data=data, previous=str(tmp_path / "published")),
        key("evaluate", data=shutil.copy(table, tmp_path / "rows.txt")),
        key("quantize", calibration=str(tmp_path / "rows.txt")),
        key("quantize", calibration=str(data)),
        key("quantize", thinking, calibration=str(data)),
    ]
    assert len(set(map(repr, keys))) == len(keys)
    assert key("evaluate", data=table) == keys[0]
    assert keys[-2]["facts"] == key("quantize", thinking, method="rtn")["facts"] == {}
