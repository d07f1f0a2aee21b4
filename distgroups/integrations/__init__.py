"""accelerate, transformers' Trainer and Lightning. Each is imported only when it is used."""

from distgroups.integrations.accelerator import create_accelerator
from distgroups.integrations.frameworks import lightning_callback, prepare_trainer
from distgroups.integrations.preparation import prepare

__all__ = ["create_accelerator", "lightning_callback", "prepare", "prepare_trainer"]
