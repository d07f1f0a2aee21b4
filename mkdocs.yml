site_name: distgroups
theme: readthedocs
hooks:
  - scripts/docs/site.py
exclude_docs: examples/
markdown_extensions:
  - toc:
      permalink: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Troubleshooting: troubleshooting.md
  - Glossary: glossary.md
  - How to:
      - how-to/audit-a-job.md
      - how-to/move-an-accelerate-script.md
      - how-to/lora-with-trl.md
      - how-to/lightning-and-fabric.md
      - how-to/preemptible-run.md
      - how-to/weights-at-every-step.md
      - how-to/muon-under-zero.md
      - how-to/mup-sweep.md
      - how-to/experts-and-pipelines.md
      - how-to/old-checkpoint.md
      - how-to/other-trainers.md
      - gpu.md
  - Checking:
      - compare.md
      - watch.md
      - findings.md
      - reports.md
      - codes.md
  - Training:
      - recipes.md
      - whole-tensor-optimizers.md
      - frameworks.md
      - configs.md
      - backends.md
  - Saving:
      - checkpoints.md
      - long-runs.md
      - gather.md
      - convert.md
      - experts-and-pipelines.md
      - hugging-face.md
      - digests.md
  - Look-up:
      - reference.md
      - commands.md
      - benchmarks.md
      - architecture.md
