"""A run's files: volumes, previews and the report, and how a rerun knows which are finished."""
