"""Job configs: the schema, and reading them from TOML files and flags."""
