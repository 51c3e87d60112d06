"""The side of `watch` that is away from the server: run the command, and judge what it reports."""
