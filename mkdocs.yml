# `make docs` builds the manual with this. The navigation comes from docs/README.md; see scripts/site_hooks.py.
site_name: Strop
site_description: An auto-tuning compiler for neural networks
site_dir: build/site
use_directory_urls: false # so that links also work in pages that are opened as files
strict: true

hooks:
  - scripts/site_hooks.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the theme's fonts would come from another host
  icon:
    logo: material/speedometer
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
  features:
    - content.code.copy
    - navigation.footer
    - search.highlight

extra_css:
  - site.css

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"`/]+' # so that "compile" finds strop.compile

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub gives, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }
