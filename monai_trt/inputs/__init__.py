"""The files that users hand to an application, and what to say when one is not what it should be."""
