# u-muP, for a model whose parameters carry mup_type tags, as unit-scaling's layers give them.
version: 1

defaults:
  lr: 1.0  # of order 1, because each weight's is divided by the root of its fan-in
  weight_decay: 1.2e-4  # the share that is lost in a step, whatever the lr

recipes:
  - umup:
      optimizer: adam
      independent_decay: true

# For a parameter without a tag:
# overrides:
#   "*.gate": {tags: {mup_type: bias}}
