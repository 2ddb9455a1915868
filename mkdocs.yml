site_name: difffl
site_description: Federated learning for PyTorch with no server
strict: true
use_directory_urls: false  # So that the site also opens from the disk.
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

nav:
  - index.md
  - Tutorials:
      - tutorials/first-run.md
      - tutorials/own-model.md
      - tutorials/strategy.md
  - How-to guides:
      - how-to/install.md
      - how-to/make-a-topology.md
      - how-to/choose-settings.md
      - how-to/image-folders.md
      - how-to/gpu.md
      - how-to/stop-and-continue.md
      - how-to/reports.md
      - how-to/load-a-model.md
      - how-to/experiments.md
      - how-to/launch-from-python.md
      - how-to/own-loop.md
      - how-to/weight-rule.md
      - how-to/simulate-an-attack.md
      - how-to/containers.md
      - how-to/ray.md
      - how-to/devices.md
      - how-to/troubleshoot.md
      - how-to/service.md
      - how-to/watch.md
      - how-to/revoke-a-key.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - reference/python.md
      - reference/topology.md
      - reference/data.md
      - reference/models.md
      - reference/training.md
      - reference/strategies.md
      - reference/experiments.md
      - reference/run-folder.md
      - reference/reports.md
      - reference/containers.md
      - reference/ray.md
      - reference/platforms.md
      - reference/protocol.md
  - Explanation:
      - explanation/architecture.md
      - explanation/faults.md
      - explanation/reproducibility.md
      - explanation/security.md
      - explanation/algorithm.md
      - explanation/drift-correction.md
      - explanation/codecs.md
      - explanation/guard.md
      - explanation/paper.md
      - explanation/measurements.md
      - explanation/performance.md
