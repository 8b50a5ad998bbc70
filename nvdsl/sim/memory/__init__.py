"""The state spaces, and the bytes behind them."""
