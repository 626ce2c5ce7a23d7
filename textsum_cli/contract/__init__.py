"""The checks that every architecture and searcher must pass, built-in or from a plug-in."""
