"""The HTTP server: a thin layer over `Summarizer.submit`."""
