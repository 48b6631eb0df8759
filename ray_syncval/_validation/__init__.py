"""One exact pass: composes sharding, metrics and the exchange."""
