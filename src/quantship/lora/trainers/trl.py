"""TRL."""

from quantship.lora.trainers.entry import Trainer

TRAINER = Trainer("TRL")
