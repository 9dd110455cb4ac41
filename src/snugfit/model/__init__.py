"""Models, defined by transformers and filled from a checkpoint by us. No other package imports transformers."""
