"""Whatever is shown in a browser or sent over HTTP: the server, its page, and the report."""
