"""What a graph needs beside its kernel, on the host: gaps, and exact relations."""
