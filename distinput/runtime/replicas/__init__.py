"""The actors behind `strategy.run`."""
