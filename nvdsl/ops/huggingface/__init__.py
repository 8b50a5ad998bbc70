"""`attention` as a back end of Transformers. Only `register_with_transformers` imports this."""
