"""Wire formats, to and from one typed request and event stream."""
