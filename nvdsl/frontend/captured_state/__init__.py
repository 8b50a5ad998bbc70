"""What a kernel uses of the objects that exist before it is traced, and the guards on them."""
