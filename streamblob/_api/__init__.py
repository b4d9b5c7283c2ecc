"""The public calls. Each is written once, as a `Job`; the bridge runs it for async and blocking callers."""
