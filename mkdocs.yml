site_name: ifr_jax
site_description: Few-shot image classification in JAX and Flax
use_directory_urls: false  # So that the site can be read from a disk.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - concepts.md
  - classifying.md
  - defects.md
  - serving.md
  - evaluating.md
  - choosing.md
  - reports.md
  - papers.md
  - clusters.md
  - training.md
  - extending.md
  - development.md
  - results.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/methods.md
      - reference/backbones.md
      - reference/datasets.md
      - reference/evaluation.md
      - reference/configs.md
      - reference/formats.md
      - reference/server.md

theme:
  name: material
  font: false  # The default fonts come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [wide.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:  # A plain `::: module` shows that module's docstring alone. The hook asks for more.
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            filters:  # Whatever the reference shows must keep working, so it hides the members that are internal.
              - "!^_"
              - "!^(compact_type|resize_compactly|resized_side)$"
              - "!^(backbone_facts|for_training|stopped_after)$"
              - "!^(check_image_size|default_preprocessing|holds_only_weights|with_choices)$"
              - "!^(blocks_in_order|enlarged|for_device|for_tuning|network|output_shapes|patch_width|pooled_width|with_pooling)$"
            heading_level: 2
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
