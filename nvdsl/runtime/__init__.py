"""Devices, and the arrays and launches that go to them."""
