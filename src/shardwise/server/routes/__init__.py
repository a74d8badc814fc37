"""One module for each subject, with a `router` that app.py includes."""
