# Pretraining with AdamW: decay on matrices only.
version: 1

defaults:
  lr: 3e-4
  weight_decay: 0.1
  betas: [0.9, 0.95]

recipes:
  # Biases, norms and other vectors are not decayed. With embeddings: true, nor are embeddings.
  - no_decay:
      embeddings: false

# Groups for the input side, the blocks and the head, so that their norms are logged apart.
split_by: [component]
