# These are scripts: the search for doctests would run them by importing them.
collect_ignore = ["programs"]
