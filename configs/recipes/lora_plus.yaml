# LoRA+: the B matrices learn faster than the A matrices. Take the catalog after applying PEFT.
version: 1

defaults:
  lr: 1e-4  # for A, and for whatever else is trainable
  weight_decay: 0.0

recipes:
  - lora_plus:
      ratio: 16
