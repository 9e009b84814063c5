"""`run` puts this folder on the module path, so every Python that it starts imports this file first."""

from cudasim.startup import install

install()
