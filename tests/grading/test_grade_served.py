"""`grade` on real vLLM and the real lm-evaluation-harness."""

import shutil

import pytest
import yaml

from quantship.grading import HARNESS
from quantship.progress import silent
from quantship.serving import VLLM

from support import models
from support.kites import REPLY, SYSTEM, chats
from support.listening import listening
from support.project import Project

pytestmark = pytest.mark.slow

THINKS = "{% if add_generation_prompt and thinking %}<think>{% endif %}"


def write_tasks(folder):
    """Two tasks of four rows. The fine-tune gets three rows of each right."""
    folder.mkdir()
    answers = [REPLY, REPLY, "red hats sail", REPLY]
    rows = [
        {"question": chat[1]["content"], "answer": answer, "label": int(answer == REPLY)}
        for chat, answer in zip(chats(4, seed=5), answers, strict=True)
    ]
    models.write_rows(folder / "rows.jsonl", rows)
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    common |= {"test_split": "test", "target_delimiter": ""}
    (folder / "common.yaml").write_text(yaml.safe_dump(common))
    (folder / "utils.py").write_text("def ask(row):\n    return row['question']\n")
    (folder / "say.yaml").write_text(
        """
        include: common.yaml
        task: say
        output_type: generate_until
        doc_to_text: !function utils.ask
        doc_to_target: answer
        generation_kwargs: {until: ["."], max_gen_toks: 24}
        metric_list: [{metric: exact_match}]
        """
    )
    (folder / "choose.yaml").write_text(
        f"""
        include: common.yaml
        task: choose
        output_type: multiple_choice
        doc_to_text: question
        doc_to_choice: [red hats sail, {REPLY}]
        doc_to_target: label
        metric_list: [{{metric: acc}}]
        """
    )


def test_rows_and_local_tasks_are_graded_with_no_network(kites, tmp_path, monkeypatch, capfd):
    project = Project(shutil.copytree(kites, tmp_path / "my project"))
    (project.folder / "base" / "chat_template.jinja").write_text(models.TEMPLATE + THINKS)
    write_tasks(project.folder / "tasks")
    thinking = {"messages": chats(1, seed=6)[0], "chat_template_kwargs": {"thinking": True}}
    models.write_rows(project.folder / "thinking.jsonl", [thinking])
    grade = {"uses": "grade", "max_tokens": 24}
    tasks = {"tasks": ["tasks/say.yaml", "tasks/choose.yaml"], "system": SYSTEM}
    unjudged = {"require": {"min_score": None}}
    project.write(
        {"uses": "merge", "adapter": "good"},
        grade | {"id": "rows", "data": "heldout.jsonl", "against": "model"},
        grade | {"id": "thinking", "data": "thinking.jsonl", "max_tokens": 3, **unjudged},
        grade | {"id": "tasks", **tasks, "require": {"min_score": 0.7}},
    )
    for environment in (VLLM, HARNESS):
        environment.program("python", silent)
    with listening() as (proxy, seen):
        for name in ("http_proxy", "https_proxy", "HF_ENDPOINT"):
            monkeypatch.setenv(name, proxy)
        steps = project.run_here()
    printed = capfd.readouterr().out
    assert seen == []
    assert printed.count("--served-model-name") == 2  # the base, and then the fine-tune for all

    rows = steps["rows"]["metrics"]
    assert (rows["score"], rows["previous_score"], rows["drop"]) == (1, 0, -1)
    assert {row["reply"] for row in rows["graded_rows"]} == {REPLY}

    assert "1 while still thinking" in steps["thinking"]["notes"][0]
    assert steps["thinking"]["metrics"]["rows_cut_off_thinking"] == 1

    tasks = steps["tasks"]["metrics"]
    assert tasks["tasks"] == {
        "choose": {"score": 0.75, "metric": "acc", "rows": 4},
        "say": {"score": 0.75, "metric": "exact_match", "rows": 4},
    }
    failed = [(r["place"], r["expected"], r["reply"]) for r in tasks["graded_rows"] if r["why"]]
    assert failed == [(f"{task}: row 3", "red hats sail", REPLY) for task in ("choose", "say")]
