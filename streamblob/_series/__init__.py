"""Numbered checkpoints: commit, retention and resume. docs/specification.md specifies what is stored."""
