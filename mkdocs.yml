site_name: fzero
site_description: ZeRO sharded training as composable pure functions on PyTorch
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, examples, fzero, fzero_kernels]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/doctests.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warnings: false}
            filters: ["!^_", "!^(advance|floor|axis|leaves)$"]

nav:
  - Start:
      - index.md
      - tutorial.md
      - layouts.md
      - errors.md
      - migrating.md
      - examples/README.md
  - Training:
      - concepts.md
      - modules.md
      - precision.md
      - rules.md
      - checkpoints.md
      - reproducible.md
      - extras.md
  - Across ranks:
      - sharding.md
      - splits.md
      - collectives.md
      - offload.md
      - planner.md
      - launch.md
      - devices.md
  - Hugging Face:
      - hugging-face.md
      - trainers.md
      - parallel-models.md
  - Reference:
      - api.md
      - performance.md
      - deepspeed-config.md
      - config-keys.md
      - checkpoint-format.md
      - CHANGELOG.md
  - Internals:
      - architecture.md
      - kernels.md
      - CONTRIBUTING.md
