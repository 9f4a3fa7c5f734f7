"""The client, the launcher and the spool of an engine that runs as a server. Each engine adds what is its own."""
