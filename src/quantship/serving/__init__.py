"""All that we know of vLLM: its loading rules, exact repairs, and how to start and query it."""

from pathlib import Path

from quantship.system.environments import Environment

VLLM = Environment("vLLM", Path(__file__).with_name("vllm.lock"))
