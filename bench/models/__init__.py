"""The built-in models, and the loading of users' own."""
