site_name: jaxrl
site_description: Actor-critic reinforcement learning in JAX, on one compiled loop
use_directory_urls: false  # so the built pages also open from a folder
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/**
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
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
            extensions: [docs/hooks.py:Examples]
            docstring_options: {warn_unknown_params: false, returns_multiple_items: false}
            docstring_section_style: list
            heading_level: 2
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: true
            filters: public
nav:
  - Home: index.md
  - contents.md
  - Start:
      - installing.md
      - tutorial.md
      - tutorial-own-task.md
      - coming-from.md
  - Train:
      - runs.md
      - how-to/environment.md
      - environments.md
      - suites.md
      - units.md
      - how-to/debug.md
      - speed.md
  - Use the results:
      - studies.md
      - deploying.md
      - scores.md
  - Change the algorithm:
      - changing.md
      - how-to/network.md
      - adding-an-agent.md
      - testing.md
      - losses.md
      - architecture.md
  - Agents:
      - agents/actor-critic.md
      - agents/impala.md
      - agents/pqn.md
      - agents/sac.md
      - agents/imitation.md
      - agents/curiosity.md
      - agents/feudal.md
      - agents/ic3net.md
      - agents/i2a.md
      - agents/unreal.md
      - agents/module-library.md
      - differences.md
  - Reference:
      - reference/functions.md
      - reference/settings.md
      - reference/losses.md
      - reference/building-blocks.md
  - Project:
      - CONTRIBUTING.md
      - CHANGELOG.md
