"""Unsloth."""

from quantship.lora.trainers.entry import Trainer

TRAINER = Trainer("Unsloth", harmless_keys=("unsloth_fixed",))
