site_name: shardwise
site_description: Run a Hugging Face model across several devices by tensor parallelism.
theme:
  name: readthedocs
hooks: [docs/hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - quickstart.md
  - Main tasks:
      - guides/run.md
      - guides/serve.md
      - guides/clients.md
      - guides/several-models.md
      - guides/retrieval.md
      - guides/quantize.md
      - guides/multi-host.md
      - guides/finetune.md
      - guides/finetune-data.md
  - Generating text:
      - guides/chat.md
      - guides/chat-page.md
      - guides/batch.md
      - guides/speculative-decoding.md
      - guides/transformers-generate.md
      - guides/adapters.md
      - guides/kv-cache-transfer.md
  - Models and devices:
      - guides/any-model.md
      - guides/saving.md
      - guides/parallelism.md
      - guides/cluster-planning.md
      - guides/gpu.md
      - guides/xla.md
      - guides/troubleshooting.md
  - Training:
      - guides/training-loop.md
      - guides/trainer.md
      - guides/trl.md
      - guides/training-layouts.md
      - guides/spmd.md
  - Other tools:
      - guides/from-vllm.md
      - guides/from-deepspeed.md
  - Reference:
      - Options: reference/options.md
      - Commands: reference/commands.md
      - reference/python-api.md
      - reference/generation.md
      - reference/http-api.md
      - reference/models.md
      - reference/supported-models.md
      - reference/combinations.md
      - reference/plans.md
      - reference/formats.md
      - reference/environment.md
      - reference/glossary.md
  - The project:
      - performance.md
      - CHANGELOG.md
      - CONTRIBUTING.md
  - Internals:
      - internals/architecture.md
      - internals/engine.md
      - internals/backends.md
      - internals/autoshard.md
      - internals/own-code.md
      - internals/training.md
