"""File formats: bytes to a `Manifest`, and `Contents` to bytes. None knows of trio or devices."""
