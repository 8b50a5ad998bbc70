"""PTX's syntax and scalar types."""
