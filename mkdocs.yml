site_name: anyeig
theme: readthedocs
extra_css: [tables.css]
strict: true
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            show_root_heading: true
            filters: ["!^_"]
            group_by_category: false
            merge_init_into_class: true
            show_source: false
            show_bases: false
            separate_signature: true
            members_order: alphabetical
nav:
  - index.md
  - choosing.md
  - Dense solvers: [dense.md, padding.md, derivatives.md, functions.md, migrating.md]
  - Iterative solvers: [partial.md, streams.md, kalman.md]
  - Array libraries: [backends.md, gpu.md, adapters.md, conformance.md]
  - Reference: [api.md, performance.md, architecture.md]
