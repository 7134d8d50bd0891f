site_name: Etude
theme: readthedocs
exclude_docs: "*.py"
strict: true
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
nav:
  - index.md
  - Tutorials: [own-environment.md, own-reward.md, embodied.md, own-algorithm.md, cluster.md]
  - Control: [off-policy.md, offline-data.md, zero.md]
  - Robots:
      - simulators.md
      - simulator-list.md
      - data-sets.md
      - advantages.md
      - families-lerobot.md
      - families-openvla.md
      - families-groot.md
      - world-models.md
      - robots.md
      - hardware.md
      - deploy.md
  - Language: [language.md, language-data.md, agents.md, tools.md, serve.md, engines.md, megatron.md]
  - generation.md
  - Reference:
      - api.md
      - keys.md
      - runs.md
      - comparing.md
      - troubleshooting.md
      - coming-from.md
      - support.md
      - benchmarks.md
      - architecture.md
      - scaling.md
