# Fine-tuning with layer-wise lr decay: the head learns fastest, and each block below it a little slower.
version: 1

defaults:
  lr: 2e-4  # the head's; a head that is tied to the embedding goes with the embedding
  weight_decay: 0.05

recipes:
  - no_decay
  - layer_decay:
      rate: 0.9
      min_scale: 0.05  # keeps the bottom of a deep model learning

# Rules of your own come after the recipes. To slow the input side further:
# rules:
#   - where: {component: input}
#     scale: {lr: 0.1}
