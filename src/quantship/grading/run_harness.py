"""Runs in lm-evaluation-harness's environment: python run_harness.py REQUEST.json

It writes each task's rows with their scores, or else the reason why it refuses a task.
"""

import copy
import json
import re
import sys
from collections.abc import Iterator
from contextlib import chdir
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

from lm_eval import simple_evaluate
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

sys.dont_write_bytecode = True  # a task's own modules lie in the user's folder
request = json.loads(Path(sys.argv[1]).read_text())
still_thinking: set[str] = set()  # the prompts whose replies never got to an answer


class Served(LocalCompletionsAPI):  # type: ignore[misc]
    """The harness's client for vLLM, with template kwargs, and answers without their reasoning."""

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> Any:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **request["template_kwargs"],
        )

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        if not request["chat"]:
            return super().generate_until(requests, disable_tqdm)
        # A task's stop strings, such as a blank line, are meant for the answer alone.
        whole = list(map(copy.copy, requests))
        for asked in whole:
            prompt, settings = asked.args
            asked.arguments = (prompt, settings | {"until": [], "skip_special_tokens": False})
        replies = super().generate_until(whole, disable_tqdm)
        return [answer(reply, *asked.args) for reply, asked in zip(replies, requests, strict=True)]


def answer(reply: str, prompt: str, settings: dict[str, Any]) -> str:
    for opening, closing in request["reasoning_markers"].items():
        if closed := re.search(closing, reply):
            reply = reply[closed.end() :].lstrip()
            break
        if prompt.rstrip().endswith(opening) or reply.lstrip().startswith(opening):
            still_thinking.add(prompt)
            return ""
    stops = settings.get("until") or []
    for stop in filter(None, [stops] if isinstance(stops, str) else stops):
        reply = reply.partition(stop)[0]
    return reply


def finish(**result: Any) -> NoReturn:
    Path(request["result"]).write_text(json.dumps(result, default=str))
    sys.exit()


def load_tasks() -> Iterator[Any]:
    manager = TaskManager(include_defaults=bool(request["names"]))  # indexing them takes seconds
    for name in request["names"]:
        if name not in manager.all_tasks:
            finish(unknown_task=name, choices=manager.all_tasks)
    yield from manager.load(request["names"])["tasks"].values()
    for file, folder in request["files"].items():
        sys.path.append(str(Path(file).parent))
        with chdir(folder):  # where its data's relative paths start
            yield from manager.load([file])["tasks"].values()


def scored_rows(task: Any, samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Choose the first metric that scores each row from 0 to 1, or the one that was asked for."""
    choices = {}
    for name in dict.fromkeys(sample["filter"] for sample in samples):
        rows = [sample for sample in samples if sample["filter"] == name]
        for metric, is_score in task.higher_is_better().items():
            values = [row.get(metric) for row in rows]
            if is_score and all(isinstance(v, Real) and 0 <= float(v) <= 1 for v in values):
                choices[f"{metric},{name}".removesuffix(",none")] = metric, rows
    wanted = (c for c, (metric, _) in choices.items() if request["metric"] in (None, c, metric))
    if not (chosen := next(wanted, None)):
        finish(unscored_task=task.task_name, choices=list(choices))
    metric, rows = choices[chosen]
    return {"metric": chosen, "rows": [described(task, row, metric) for row in rows]}


def described(task: Any, sample: dict[str, Any], metric: str) -> dict[str, Any]:
    prompt, expected = sample["arguments"][0][0], sample["target"]
    reply = sample["resps"][0][0]
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        likelihoods = [float(value) for value, _ in sample["filtered_resps"][: len(choices)]]
        if metric == "acc_norm":
            likelihoods = [x / max(len(c), 1) for x, c in zip(likelihoods, choices, strict=True)]
        reply = choices[likelihoods.index(max(likelihoods))]
        expected = dict(enumerate(choices)).get(expected) if type(expected) is int else expected
    elif task.OUTPUT_TYPE == "loglikelihood":
        reply = f"log-probability {reply[0]:.2f}"
    return {
        "id": sample["doc_id"],
        "digest": sample["doc_hash"],
        "ask": str(task.doc_to_text(sample["doc"])),
        "expected": str(expected),
        "reply": str(reply),
        "score": float(sample[metric]),
        "still_thinking": prompt in still_thinking,
    }


tasks: dict[str, Any] = {}
for task in load_tasks():
    if tasks.setdefault(task.task_name, task) is not task:
        finish(repeated_task=task.task_name)
results = simple_evaluate(
    Served(**request["client"], add_bos_token=not request["chat"]),
    tasks=list(tasks.values()),
    task_manager=TaskManager(include_defaults=False),
    limit=request["samples"],
    system_instruction=request["system"],
    apply_chat_template=request["chat"],
    gen_kwargs=request["generation"],
    bootstrap_iters=0,
)
finish(tasks={name: scored_rows(tasks[name], rows) for name, rows in results["samples"].items()})
