"""A YAML spec: read, overridden, validated and ordered."""
