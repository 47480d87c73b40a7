"""Serving a checkpoint with real vLLM, and questioning it."""

from pathlib import Path

from quantship.system.environments import Environment

VLLM = Environment("vLLM", Path(__file__).with_name("vllm.lock"))
