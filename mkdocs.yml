site_name: nbcluster
site_description: Train a notebook cell on Dask workers, with live curves inline
site_dir: build/site
# So that the site's links also work from disk, with no server.
use_directory_urls: false

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The theme would fetch its fonts from Google.
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [site.css]

# Pages keep to the Markdown that GitHub also shows.
markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true

nav:
  - Overview: README.md
  - First steps:
      - first-steps/install.md
      - first-steps/first-run.md
      - first-steps/more-machines.md
  - Guides:
      - guides/data.md
      - guides/panel.md
      - guides/notebooks.md
      - guides/recovery.md
      - guides/stored-runs.md
      - guides/sweeps.md
      - guides/jax.md
      - guides/pytorch.md
      - guides/language-models.md
      - guides/sharding.md
      - guides/accelerators.md
      - guides/speed.md
      - guides/ssh.md
      - guides/slurm.md
      - guides/kubernetes.md
      - guides/gke.md
      - guides/vertex.md
      - guides/workshops.md
      - guides/debugging.md
      - guides/troubleshooting.md
  - Reference:
      - reference/magics.md
      - reference/launchers.md
      - reference/command-line.md
      - reference/python.md
      - reference/settings.md
      - reference/cells.md
      - reference/packages.md
      - reference/backends.md
      - reference/exactness.md
      - reference/scalars.md
      - reference/checkpoints.md
      - reference/sweeps.md
      - reference/queue.md
      - reference/doctor.md
      - reference/security.md
      - reference/formats.md
      - reference/performance.md
      - reference/glossary.md
      - reference/design.md
