"""Serving a checkpoint with real vLLM, and questioning it."""

from pathlib import Path

from quantship.environments import Environment

VLLM = Environment("vLLM", Path(__file__).with_name("vllm.lock"))
