"""From a file, a folder or a data set on the Hub to its rows."""
