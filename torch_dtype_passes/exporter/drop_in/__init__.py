"""`promote_types`, with its workarounds for the stock exporter."""
