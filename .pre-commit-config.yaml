# The tools are those of the extra `dev`, so these checks are the ones that CI makes.
repos:
  - repo: local
    hooks:
      - {id: lint, name: ruff check, entry: ruff check, language: system, types: [python]}
      - id: format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, markdown]
      - {id: types, name: mypy, entry: mypy, language: system, files: ^jaxrl/, pass_filenames: false}
      - id: layers
        name: layers
        entry: lint-imports
        language: system
        files: ^jaxrl/
        pass_filenames: false
