"""One replica: what it trains, the arithmetic of its updates, and `Trainer`."""
