"""Marking a served model's replies: to rows of chats, or to lm-evaluation-harness tasks."""

from pathlib import Path

from quantship.system.environments import Environment

HARNESS = Environment("lm-evaluation-harness", Path(__file__).with_name("lm-eval.lock"), 2**30)
