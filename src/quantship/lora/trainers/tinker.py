"""Tinker."""

from quantship.lora.trainers.entry import Trainer

TRAINER = Trainer("Tinker")
