version: 1
defaults: {lr: 1e-1, weight_decay: 0.25}
split_by: [component]
overrides:
  "1.weight": {tags: {gain: true}}
recipes:
  - no_decay: {embeddings: false}
rules:
  - where: {any: [{role: head}, {tied: true}], not: {tag: gain}}
    scale: {lr: 0.5}
  - where: "*.bias"
    exclude: true
