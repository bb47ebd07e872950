site_name: envkit
site_description: Exact, fast and dependable vector environments and wrappers for reinforcement learning
site_dir: build/site
exclude_docs: "*.py"
hooks: [docs/hooks.py]
extra_css: [extra.css]
watch: [envkit, examples, README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  examples/
  LICENSE.md

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            filters: ["!^_", "!^envkit_"]
            heading_level: 1
            inherited_members: true
            line_length: 100
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - Build envs: [factories.md, recipes.md, atari.md, multi-agent.md, wrappers.md, normalize.md, testing.md]
      - Run them in parallel: [vector-envs.md, workers.md, vector-wrappers.md, scaling.md, pool.md, ray.md]
      - Train: [trainers.md, migrating.md, agents.md, failures.md, snapshots.md]
      - Measure: [evaluation.md, logs.md, reports.md, cli.md]
  - Reference:
      - envkit: reference/envkit.md
      - envkit.vec: reference/vec.md
      - envkit.wrappers: reference/wrappers.md
      - envkit.atari: reference/atari.md
      - envkit.multi: reference/multi.md
      - envkit.adapters: reference/adapters.md
      - envkit.rollout: reference/rollout.md
      - envkit.snapshots: reference/snapshots.md
      - envkit.logs: reference/logs.md
      - envkit.reports: reference/reports.md
      - envkit.testing: reference/testing.md
      - envkit.agents: reference/agents.md
  - performance.md
  - Development: [changelog.md, contributing.md, architecture.md]
