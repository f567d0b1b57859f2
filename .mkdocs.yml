# mkdocs build --strict -f .mkdocs.yml
site_name: invprob
site_description: Inverse probability for Markov processes
docs_dir: docs
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: { permalink: true }
hooks: [docs/_site.py]
exclude_docs: |
  _site.py
  __pycache__
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
