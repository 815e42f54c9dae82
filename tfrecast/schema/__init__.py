"""The schema language: feature declarations, and their parsing from and formatting as YAML."""
