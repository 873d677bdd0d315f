"""What FoBa needs beside its kernel, on the host, to fit a chain or a graph to a table."""
