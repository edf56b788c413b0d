"""Documents to rows to global batches, in an order that depends on the config alone."""
