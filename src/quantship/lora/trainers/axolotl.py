"""Axolotl."""

from quantship.lora.trainers.entry import Trainer

TRAINER = Trainer("Axolotl")
