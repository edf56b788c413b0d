"""The run config: its schema, and loading it from YAML with overrides."""
