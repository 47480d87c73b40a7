"""Read, override, validate and order a YAML spec, opening no other file and no connection."""
