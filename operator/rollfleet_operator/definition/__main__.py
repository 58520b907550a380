"""`make generate`: writes the generated files, relative to the repository's root."""

from pathlib import Path

from rollfleet_operator.definition.files import generated_files

for name, text in generated_files().items():
    Path(name).write_text(text, encoding="utf-8")
