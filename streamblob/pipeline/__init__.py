"""The engine: trio holds the plan, back-pressure and cancellation, and worker threads move the bytes."""
