"""Regular languages: patterns, formats, and the text of JSON strings and numbers."""
