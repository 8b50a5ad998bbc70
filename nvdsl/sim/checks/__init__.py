"""The checks of races, barriers and undefined values."""
