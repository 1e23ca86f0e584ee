site_name: jaxtorch_prim
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [mkdocs_hooks/source_pages.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions: [pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^set_view$"]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Guides:
      - guides/hugging-face.md
      - guides/solvers.md
      - guides/slow-code.md
      - guides/sharding.md
      - guides/large-models.md
      - guides/gpu.md
      - guides/export.md
      - guides/exchange.md
      - guides/flax-equinox.md
      - guides/migrating.md
  - faq.md
  - Reference:
      - reference/api.md
      - reference/calls.md
      - reference/backends.md
      - reference/fastest.md
      - reference/inductor.md
      - reference/xla.md
      - reference/sharp-bits.md
      - reference/guarantees.md
      - benchmarks.md
      - conformance.md
  - Internals:
      - internals/architecture.md
      - internals/design.md
      - internals/stablehlo.md
      - internals/cuda.md
      - internals/development.md
