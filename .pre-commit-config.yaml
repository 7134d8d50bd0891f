# Turn on with `make install && .venv/bin/pre-commit install`. The hooks use the pinned tools in .venv.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, files: ^src/, pass_filenames: false}
      - {id: layers, name: import-linter, entry: .venv/bin/lint-imports, language: system, files: ^src/, pass_filenames: false}
