"""`actorbench serve`: a server behind a port, for openpi's, Triton's and our own clients."""
